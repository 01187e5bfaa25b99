# Three agents cover three landmarks. Needs the multiagent extra.
model:
  class_path: VDN
  init_args:
    critic: {class_path: GRU, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128]}}}}
    agent_ids: true
    gamma: 0.85
    lr: 1e-3
    updates_per_frame: 0.125
    prefill_frames: 5e3
    observation_scaling: running
    tau: 0.02
    sequence_length: 5
    burn_in: 2
    batch_size: 24
    n_steps: 2
    epsilon_frames: 5e4
    compile: true
    normalize_rewards: false
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_spread_v4
    env_kwargs: {continuous_actions: false}
    num_envs: 16
    total_frames: 1.2e5
    frames_per_epoch: 2e4
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/vdn/simple_spread_gru
