# Only memory can tell how fast the pendulum swings.
model:
  class_path: PPO
  init_args:
    actor: {class_path: GRU, init_args: {hidden_size: 64}}
    critic: {class_path: GRU, init_args: {hidden_size: 64}}
    lr: 2e-3
    gamma: 0.95
    rollout_steps: 64
    batch_size: 256
    sequence_length: 8
    compile: true
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: lightning_rl/PendulumNoVelocity-v0
    num_envs: 32
    total_frames: 3e5
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/pendulum_no_velocity
