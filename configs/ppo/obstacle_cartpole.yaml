# Drives the cart-pole past a new layout of obstacles in each episode.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    rollout_steps: 128
    batch_size: 256
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: lightning_rl/ObstacleCartPole-v0
    num_envs: 16
    total_frames: 2e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/obstacle_cartpole
