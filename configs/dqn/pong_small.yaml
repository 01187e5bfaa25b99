# Atari at half the usual side, with a small network, so that one core trains it. Needs the atari extra.
# A frame is one action, which lasts four of the emulator's frames.
model:
  class_path: DQN
  init_args:
    critic: {class_path: CNN, init_args: {layers: [[16, 4, 2], [16, 4, 2]], hidden_sizes: [128]}}
    dueling: true
    observation_scaling: running
    lr: 5e-4
    gamma: 0.98
    batch_size: 32
    n_steps: 5
    rollout_steps: 4
    prefill_frames: 1e4
    epsilon_end: 0.02
    epsilon_frames: 6e4
    target_interval: 250
    replay_size: 1e5
    compile: true
    normalize_rewards: false
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: ALE/Pong-v5
    env_kwargs: {frameskip: 1, repeat_action_probability: 0.0}
    wrappers: [{AtariPreprocessing: {noop_max: 30, frame_skip: 4, screen_size: 42}}]
    frame_stack: 4
    reward_fn: numpy.sign
    num_envs: 8
    total_frames: 4e5
    frames_per_epoch: 4e4
    eval_episodes: 1
trainer:
  accelerator: auto
  default_root_dir: runs/dqn/pong_small
