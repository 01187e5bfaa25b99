# Four cart-poles that explore by a decaying epsilon. Each client's epsilon, loss and replay size are logged.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DQN
      init_args:
        rollout_steps: 4
        epsilon_end: 0.02
        epsilon_frames: 8e3
        epsilon_decay: exponential
    merge_interval: 10
    merge_rule: {class_path: SharedAdam}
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
