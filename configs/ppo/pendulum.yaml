# Works with either distribution: add --model.distribution beta.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    gamma: 0.95
    rollout_steps: 128
    batch_size: 128
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: Pendulum-v1
    num_envs: 16
    total_frames: 1.5e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/pendulum
