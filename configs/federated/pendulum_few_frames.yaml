# The five pendulums of federated/pendulum with 240 frames each, which is little more than one episode.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DDPG
      init_args:
        actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
        critic: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
        lr: 3e-3
        critic_lr: 1e-2
        gamma: 0.95
        tau: 0.1
        output_penalty: 0.01
        noise_std: 0.4
        prefill_frames: 40
        updates_per_frame: 8
        rollout_steps: 10
    merge_interval: 20
    private: [critics]
    merge_rule: {class_path: FisherAvg}
data:
  class_path: FederatedDataModule
  init_args:
    env: Pendulum-v1
    client_env_kwargs: [{g: 7.0}, {g: 8.5}, {g: 10.0}, {g: 11.5}, {g: 13.0}]
    held_out_env_kwargs: [{g: 6.0}, {g: 9.25}, {g: 14.0}]
    num_envs: 2
    total_frames: 240
    frames_per_epoch: 80
trainer:
  accelerator: cpu
  default_root_dir: runs/federated/pendulum_few_frames
