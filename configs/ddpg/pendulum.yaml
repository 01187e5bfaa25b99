# The default arguments suffice.
model:
  class_path: DDPG
data:
  class_path: RolloutDataModule
  init_args:
    env: Pendulum-v1
    total_frames: 2e4
    frames_per_epoch: 2e3
trainer:
  accelerator: cpu
  default_root_dir: runs/ddpg/pendulum
