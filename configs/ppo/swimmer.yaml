# Needs the mujoco extra. Swimming pays only over long horizons, hence gamma.
model:
  class_path: PPO
  init_args:
    lr: 6e-4
    critic_lr: 1e-3
    rollout_steps: 1000
    batch_size: 250
    initial_std: 0.6
    compile: true
    gamma: 0.9999
    gae_lambda: 0.98
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: Swimmer-v5
    num_envs: 4
    total_frames: 1e6
    eval_episodes: 5
    frames_per_epoch: 1e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/swimmer
