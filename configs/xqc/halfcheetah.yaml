# Needs the mujoco extra.
model:
  class_path: XQC
  init_args:
    atoms: 51
    schedule: linear
    updates_per_frame: 2
    prefill_frames: 5e3
    rollout_steps: 16
    compile: true
    normalize_rewards: false
    epsilon_hold: 1
    observation_scaling: bounds
data:
  class_path: RolloutDataModule
  init_args:
    env: HalfCheetah-v5
    total_frames: 1e5
    eval_episodes: 2
    frames_per_epoch: 1e4
trainer:
  accelerator: auto
  default_root_dir: runs/xqc/halfcheetah
