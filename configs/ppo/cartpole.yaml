# Balances the pole in well under a minute.
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    batch_size: 128
data:
  class_path: RolloutDataModule
  init_args:
    env: CartPole-v1
    total_frames: 4e4
    frames_per_epoch: 4e3
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/cartpole
