# Three agents cover three landmarks.
# Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: GRU, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128, 128], layer_norm: true}}}}
    critic: {class_path: GRU, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128, 128], layer_norm: true}}}}
    sequence_length: 5
    share_parameters: false
    rewards: team
    lr: 2e-3
    gamma: 0.9
    gae_lambda: 0.6
    rollout_steps: 25
    batch_size: 1000
    update_epochs: 4
    initial_std: 1.2
    entropy_weight: 0.015
    compile: true
    center_rewards: false
    correlated_share: 0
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
