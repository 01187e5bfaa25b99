# Four agents each drive to their own goal without colliding. Needs the vmas extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64], activation: relu}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128], activation: relu}}
    lr: 1e-3
    gamma: 0.9
    gae_lambda: 0.8
    rollout_steps: 25
    batch_size: 400
    update_epochs: 8
    entropy_weight: 0.0
    initial_std: 0.8
    rewards: individual
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: vmas/navigation
    max_episode_steps: 100
    num_envs: 64
    total_frames: 1.5e5
    frames_per_epoch: 1.5e4
    eval_episodes: 20
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/vmas_navigation
