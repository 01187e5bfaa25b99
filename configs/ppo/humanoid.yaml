# Needs the mujoco extra.
model:
  class_path: PPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [128, 128], activation: tanh}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128], activation: tanh}}
    lr: 2e-4
    critic_lr: 5e-4
    gamma: 0.98
    gae_lambda: 0.9
    rollout_steps: 128
    batch_size: 256
    update_epochs: 5
    initial_std: 0.4
    compile: true
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: Humanoid-v5
    num_envs: 32
    total_frames: 5e6
    eval_episodes: 5
    frames_per_epoch: 2.5e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/humanoid
