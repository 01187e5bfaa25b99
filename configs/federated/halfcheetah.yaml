# Five cheetahs whose bodies have 0.7 to 1.3 times the usual masses. Needs the mujoco extra.
model:
  class_path: Federated
  init_args:
    algorithm:
      class_path: DDPG
      init_args:
        actor: {class_path: MLP, init_args: {hidden_sizes: [128, 128]}}
        critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128], layer_norm: true}}
        prefill_frames: 2500
        updates_per_frame: 2
        noise_std: 0.15
        rollout_steps: 16
        compile: true
        normalize_rewards: false
        epsilon_hold: 1
        observation_scaling: bounds
    merge_interval: 20
    merge_rule: {class_path: FisherAvg, init_args: {momentum: 0.5}}
data:
  class_path: FederatedDataModule
  init_args:
    env: lightning_rl/HalfCheetahMass-v0
    client_env_kwargs: [{mass_scale: 0.7}, {mass_scale: 0.85}, {mass_scale: 1.0}, {mass_scale: 1.15}, {mass_scale: 1.3}]
    held_out_env_kwargs: [{mass_scale: 1.5}, {mass_scale: {torso: 2.0}}]
    total_frames: 2e4
    frames_per_epoch: 2500
    eval_episodes: 3
trainer:
  accelerator: auto
  default_root_dir: runs/federated/halfcheetah
