# Needs the mujoco extra.
model:
  class_path: PPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [128, 128, 128], activation: tanh}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128, 128], activation: tanh}}
    distribution: beta
    lr: 4.5e-4
    rollout_steps: 80
    batch_size: 512
    update_epochs: 5
    max_grad_norm: 3.5
    compile: true
data:
  class_path: RolloutDataModule
  init_args:
    env: Humanoid-v5
    num_envs: 128
    total_frames: 3e7
    eval_episodes: 5
trainer:
  default_root_dir: runs/ppo/humanoid
