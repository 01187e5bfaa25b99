# Five pendulums with gravity from 7 to 13. With --model.merge_interval null they train independently.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DDPG
      init_args:
        actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
        critic: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
        lr: 2e-3
        gamma: 0.98
        n_steps: 3
        tau: 0.02
        noise_std: 0.4
        updates_per_frame: 0.25
        rollout_steps: 5
    merge_interval: 50
    # The policy cannot see gravity. With equal weights it suits about 10, and often fails to swing up at 13.
    client_weights: [1, 1, 2, 4, 8]
data:
  class_path: FederatedDataModule
  init_args:
    env: Pendulum-v1
    client_env_kwargs: [{g: 7.0}, {g: 8.5}, {g: 10.0}, {g: 11.5}, {g: 13.0}]
    held_out_env_kwargs: [{g: 6.0}, {g: 9.25}, {g: 14.0}]
    num_envs: 4
    total_frames: 1e4
    frames_per_epoch: 2e3
trainer:
  default_root_dir: runs/federated/pendulum
