# Four cart-poles that explore by a decaying epsilon. Each client's epsilon, loss and replay size are logged.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DQN
      init_args:
        n_steps: 5
        gamma: 0.995
        observation_scaling: running
        rollout_steps: 4
        epsilon_start: 1.0
        epsilon_end: 0.02
        epsilon_frames: 8e3
        epsilon_decay: exponential
        normalize_rewards: false
        critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128]}}
        prefill_frames: 1000
        epsilon_hold: 1
    merge_interval: 50
    log_clients: true
data:
  class_path: FederatedDataModule
  init_args:
    env: CartPole-v1
    client_env_kwargs: [{}, {}, {}, {}]
    num_envs: 4
    total_frames: 4e4
    frames_per_epoch: 8e3
trainer:
  accelerator: cpu
  default_root_dir: runs/federated/cartpole
