# One network learns both sides by playing itself and its earlier versions. Only evaluation meets a random player.
# Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [128, 128]}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128]}}
    critic_view: local
    observation_scaling: bounds
    lr: 2e-3
    gamma: 1.0
    rollout_steps: 16
    batch_size: 256
    update_epochs: 4
    entropy_weight: 0.2
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: pettingzoo/tictactoe_v3
    opponent_pool: 5
    eval_fixed_agents: {"*": random}
    best_metric: eval/loss_rate
    best_mode: min
    num_envs: 64
    total_frames: 1.5e5
    frames_per_epoch: 3e4
    eval_episodes: 300
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/tictactoe
