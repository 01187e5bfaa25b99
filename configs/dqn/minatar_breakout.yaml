# Needs the minatar extra.
model:
  class_path: DQN
  init_args:
    critic: {class_path: CNN, init_args: {hidden_sizes: [128]}}
    lr: 5e-4
    dueling: true
    batch_size: 64
    updates_per_frame: 0.125
    prefill_frames: 5e3
    epsilon_end: 0.02
    epsilon_frames: 1e5
    target_interval: 250
    replay_size: 1e5
    compile: true
    normalize_rewards: false
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: MinAtar/Breakout-v1
    num_envs: 16
    max_episode_steps: 2500
    total_frames: 1e6
    frames_per_epoch: 1e5
trainer:
  accelerator: auto
  default_root_dir: runs/dqn/minatar_breakout
