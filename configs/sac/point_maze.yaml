# A ball must find a goal in a U-shaped maze, and is paid only there. Needs the robotics extra.
model:
  class_path: SAC
  init_args:
    hindsight_goals: 4
    actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
    gamma: 0.99
    n_steps: 4
    lr: 1e-3
    updates_per_frame: 0.25
    prefill_frames: 1e4
    compile: true
    normalize_rewards: false
    schedule: constant
    epsilon_hold: 1
    observation_scaling: bounds
data:
  class_path: RolloutDataModule
  init_args:
    env: PointMaze_UMaze-v3
    env_kwargs: {continuing_task: false}
    reward_shift: -1
    num_envs: 8
    total_frames: 6e4
    frames_per_epoch: 1e4
    eval_episodes: 50
    info_keys: [success]
    best_metric: success
trainer:
  accelerator: cpu
  default_root_dir: runs/sac/point_maze
