# Three hunters learn to catch a faster, scripted prey. Each step of contact pays every hunter 10.
# Hunters and prey alike hold each action for three steps, so that early play gets far enough to make catches.
# Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64], activation: tanh}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
    lr: 3e-3
    gamma: 0.9
    gae_lambda: 0.8
    rollout_steps: 18
    batch_size: 144
    update_epochs: 6
    entropy_weight: 0.01
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_tag_v4
    teams: {hunters: [adversary_*], prey: [agent_*]}
    fixed_agents: {prey: "lightning_rl.envs.shipped.tag_prey:flee"}
    action_repeat: 3
    num_envs: 32
    total_frames: 5e4
    frames_per_epoch: 1e4
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/simple_tag
