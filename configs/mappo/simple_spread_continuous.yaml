# Three agents cover three landmarks. With weights of their own they soon settle on one each.
# Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [64], activation: tanh}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
    share_parameters: false
    rewards: team
    lr: 2e-3
    gamma: 0.9
    gae_lambda: 0.8
    rollout_steps: 25
    batch_size: 400
    update_epochs: 6
    initial_std: 0.7
    compile: true
    center_rewards: false
    correlated_share: 0
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_spread_v4
    env_kwargs: {continuous_actions: true}
    num_envs: 64
    total_frames: 4e5
    frames_per_epoch: 4e4
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/simple_spread_continuous
