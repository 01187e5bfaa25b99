# Only the speaker knows the goal, and only the listener can move. Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64], activation: relu}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128], activation: relu}}
    lr: 1.5e-3
    gamma: 0.9
    gae_lambda: 0.95
    rollout_steps: 25
    batch_size: 400
    update_epochs: 8
    entropy_weight: 0.02
    rewards: team
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_speaker_listener_v4
    num_envs: 64
    total_frames: 2e5
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/speaker_listener
