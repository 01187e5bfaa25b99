# Five cheetahs whose bodies have 0.7 to 1.3 times the usual masses. Needs the mujoco extra.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DDPG
      init_args:
        critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128], layer_norm: true}}
        prefill_frames: 2500
        noise_std: 0.15
        rollout_steps: 10
        epsilon_hold: 1
    merge_interval: 10
    merge_rule: {class_path: SharedAdam}
data:
  class_path: FederatedDataModule
  init_args:
    env: lightning_rl/HalfCheetahMass-v0
    client_env_kwargs: [{mass_scale: 0.7}, {mass_scale: 0.85}, {mass_scale: 1.0}, {mass_scale: 1.15}, {mass_scale: 1.3}]
    held_out_env_kwargs: [{mass_scale: 1.5}, {mass_scale: {torso: 2.0}}]
    total_frames: 1e5
    frames_per_epoch: 1e4
    eval_episodes: 3
trainer:
  accelerator: auto
  default_root_dir: runs/federated/halfcheetah
