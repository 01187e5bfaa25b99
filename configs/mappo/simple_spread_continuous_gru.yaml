# Three agents cover three landmarks. With weights of their own they soon settle on one each.
# Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: GRU, init_args: {hidden_size: 32}}
    critic: {class_path: GRU, init_args: {hidden_size: 32, before: {class_path: MLP, init_args: {hidden_sizes: [64]}}}}
    sequence_length: 5
    share_parameters: false
    rewards: team
    lr: 3e-3
    gamma: 0.9
    gae_lambda: 0.8
    rollout_steps: 25
    batch_size: 1000
    update_epochs: 5
    initial_std: 0.7
    compile: true
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_spread_v4
    env_kwargs: {continuous_actions: true}
    num_envs: 200
    total_frames: 2e6
    frames_per_epoch: 2e5
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/simple_spread_continuous_gru
