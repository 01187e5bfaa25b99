# 1,024 pendulums as one batch of tensors, on the learner's device.
model:
  class_path: PPO
  init_args:
    lr: 3e-3
    gamma: 0.95
    rollout_steps: 32
    batch_size: 2048
    update_epochs: 5
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: lightning_rl/BatchedPendulum-v0
    num_envs: 1024
    total_frames: 1.5e6
    eval_episodes: 50
trainer:
  accelerator: auto
  devices: 1
  default_root_dir: runs/ppo/batched_pendulum
