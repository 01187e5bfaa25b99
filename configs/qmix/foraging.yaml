# Level-based foraging: two agents must lift each of two foods together. Needs the gridworlds extra.
model:
  class_path: QMIX
  init_args:
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128], layer_norm: true}}
    gamma: 0.9
    lr: 1e-3
    batch_size: 128
    updates_per_frame: 0.03125
    prefill_frames: 1e5
    prioritized: true
    epsilon_start: 0.8
    epsilon_end: 0.3
    epsilon_frames: 5e5
    compile: true
    normalize_rewards: false
    schedule: constant
    epsilon_hold: 1
    observation_scaling: bounds
data:
  class_path: RolloutDataModule
  init_args:
    env: Foraging-8x8-2p-2f-coop-v3
    num_envs: 64
    total_frames: 1.1e6
    frames_per_epoch: 1e5
    eval_episodes: 50
trainer:
  accelerator: cpu
  default_root_dir: runs/qmix/foraging
