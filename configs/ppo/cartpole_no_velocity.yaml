# Only memory can tell which way the pole is falling.
model:
  class_path: PPO
  init_args:
    actor: {class_path: GRU, init_args: {hidden_size: 64}}
    critic: {class_path: GRU, init_args: {hidden_size: 64}}
    lr: 1e-3
    gamma: 0.98
    rollout_steps: 64
    batch_size: 256
    sequence_length: 16
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: lightning_rl/CartPoleNoVelocity-v0
    num_envs: 16
    total_frames: 1.9e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/cartpole_no_velocity
