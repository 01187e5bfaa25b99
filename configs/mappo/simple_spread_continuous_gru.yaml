# Three agents cover three landmarks. Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: GRU, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [64], activation: relu}}}}
    critic: {class_path: GRU, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128], activation: relu}}}}
    sequence_length: 5
    lr: 1.5e-3
    gamma: 0.9
    gae_lambda: 0.8
    rollout_steps: 25
    batch_size: 400
    update_epochs: 8
    entropy_weight: 0.005
    initial_std: 0.8
    rewards: team
    compile: true
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_spread_v4
    env_kwargs: {continuous_actions: true}
    num_envs: 64
    total_frames: 8e5
    eval_episodes: 30
trainer:
  default_root_dir: runs/mappo/simple_spread_continuous_gru
