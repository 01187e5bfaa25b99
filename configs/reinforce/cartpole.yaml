# One update for every four episodes.
model:
  class_path: REINFORCE
  init_args:
    lr: 5e-3
    baseline: true
    schedule: linear
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: CartPole-v1
    num_envs: 4
    total_frames: 2e5
trainer:
  accelerator: cpu
  default_root_dir: runs/reinforce/cartpole
