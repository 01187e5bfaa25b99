# Three hunters learn to catch a faster, scripted prey. Each catch pays every hunter 10.
# Needs the multiagent extra.
model:
  class_path: MAPPO
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [64, 64], activation: tanh}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [64, 64]}}
    lr: 2e-3
    gamma: 0.95
    gae_lambda: 0.9
    rollout_steps: 25
    batch_size: 200
    update_epochs: 6
    entropy_weight: 0.01
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_tag_v4
    teams: {hunters: [adversary_*], prey: [agent_*]}
    fixed_agents: {prey: "lightning_rl.envs.shipped.tag_prey:flee"}
    num_envs: 32
    total_frames: 1e5
    frames_per_epoch: 2.5e4
    eval_episodes: 50
trainer:
  accelerator: cpu
  default_root_dir: runs/mappo/simple_tag
