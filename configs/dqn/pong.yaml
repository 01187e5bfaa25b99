# Atari with the standard preprocessing. Needs the atari extra, and 7 GB of memory once the replay is full.
model:
  class_path: DQN
  init_args:
    critic: {class_path: CNN, init_args: {hidden_sizes: [512]}}
    lr: 1e-4
    batch_size: 32
    n_steps: 1
    prefill_frames: 8e4
    epsilon_end: 0.01
    epsilon_frames: 1e6
    target_interval: 250
    replay_size: 1e6
    compile: true
    normalize_rewards: false
    schedule: constant
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: ALE/Pong-v5
    env_kwargs: {frameskip: 1, repeat_action_probability: 0.0}
    wrappers: [{AtariPreprocessing: {noop_max: 30, frame_skip: 4, screen_size: 84}}]
    frame_stack: 4
    reward_fn: numpy.sign
    total_frames: 1e7
    eval_episodes: 5
trainer:
  accelerator: auto
  default_root_dir: runs/dqn/pong
