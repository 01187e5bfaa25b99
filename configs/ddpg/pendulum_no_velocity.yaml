# Only memory can tell how fast the pendulum swings.
model:
  class_path: DDPG
  init_args:
    actor: {class_path: LSTM, init_args: {hidden_size: 64}}
    critic: {class_path: LSTM, init_args: {hidden_size: 64}}
    gamma: 0.98
    n_steps: 2
    sequence_length: 8
    burn_in: 4
    batch_size: 16
    updates_per_frame: 0.25
    lr: 1e-3
    critic_lr: 2e-3
    tau: 0.02
    output_penalty: 1e-2
    schedule: linear
    compile: true
    normalize_rewards: false
    prefill_frames: 1000
    epsilon_hold: 1
    observation_scaling: bounds
data:
  class_path: RolloutDataModule
  init_args:
    env: lightning_rl/PendulumNoVelocity-v0
    num_envs: 8
    total_frames: 5e4
    frames_per_epoch: 5e3
trainer:
  accelerator: cpu
  default_root_dir: runs/ddpg/pendulum_no_velocity
