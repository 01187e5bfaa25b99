# Three agents cover three landmarks. Needs the multiagent extra.
model:
  class_path: MADDPG
  init_args:
    actor: {class_path: GRU, init_args: {hidden_size: 32}}
    critic: {class_path: GRU, init_args: {hidden_size: 48}}
    share_parameters: false
    gamma: 0.9
    n_steps: 3
    lr: 1e-3
    critic_lr: 2e-3
    schedule: linear
    updates_per_frame: 0.0625
    prefill_frames: 5e3
    observation_scaling: running
    tau: 0.04
    sequence_length: 5
    burn_in: 2
    batch_size: 24
    rewards: team
    noise_std: 0.3
    compile: true
    normalize_rewards: false
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: mpe2/simple_spread_v4
    env_kwargs: {continuous_actions: true}
    num_envs: 32
    total_frames: 1.6e5
    frames_per_epoch: 4e4
    eval_episodes: 30
trainer:
  accelerator: cpu
  default_root_dir: runs/maddpg/simple_spread_gru
