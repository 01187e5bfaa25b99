# Five cheetahs whose bodies have 0.7 to 1.3 times the usual masses. Needs the mujoco extra.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DDPG
      init_args:
        actor: {class_path: MLP, init_args: {hidden_sizes: [256, 256]}}
        critic: {class_path: MLP, init_args: {hidden_sizes: [256, 256]}}
        batch_size: 256
        prefill_frames: 1e4
        tau: 0.005
        noise_std: 0.1
        rollout_steps: 16
        compile: true
    merge_interval: 200
data:
  class_path: FederatedDataModule
  init_args:
    env: lightning_rl/HalfCheetahMass-v0
    client_env_kwargs: [{mass_scale: 0.7}, {mass_scale: 0.85}, {mass_scale: 1.0}, {mass_scale: 1.15}, {mass_scale: 1.3}]
    held_out_env_kwargs: [{mass_scale: 1.5}, {mass_scale: {torso: 2.0}}]
    total_frames: 2e5
    eval_episodes: 3
trainer:
  accelerator: auto
  default_root_dir: runs/federated/halfcheetah
