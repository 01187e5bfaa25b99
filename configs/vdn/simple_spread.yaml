# Three agents cover three landmarks. Needs the multiagent extra.
model:
  class_path: VDN
  init_args:
    agent_ids: true
    gamma: 0.85
    lr: 1e-3
    updates_per_frame: 0.125
    prefill_frames: 5e3
    observation_scaling: running
    tau: 0.02
    n_steps: 2
    epsilon_frames: 6e4
    compile: true
    normalize_rewards: false
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128]}}
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_spread_v4
    env_kwargs: {continuous_actions: false}
    num_envs: 16
    total_frames: 2e5
    frames_per_epoch: 2e4
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/vdn/simple_spread
