# Needs the mujoco extra.
model:
  class_path: PPO
  init_args:
    lr: 3e-4
    critic_lr: 1e-3
    rollout_steps: 128
    batch_size: 128
    initial_std: 0.3
    compile: true
    gamma: 0.9
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: Reacher-v5
    num_envs: 16
    total_frames: 1e6
    eval_episodes: 5
    frames_per_epoch: 1e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/reacher
