# Five pendulums with gravity from 7 to 13. With --model.merge_interval null they train independently.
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
        schedule: linear
        gamma: 0.98
        tau: 0.1
        output_penalty: 0.01
        noise_std: 0.4
        prefill_frames: 1000
        updates_per_frame: 0.2
        rollout_steps: 5
    merge_interval: 10
    merge_rule: {class_path: SharedAdam}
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
  accelerator: cpu
  default_root_dir: runs/federated/pendulum
