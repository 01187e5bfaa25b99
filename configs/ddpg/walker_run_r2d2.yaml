# Recurrent distributed DDPG in the manner of R2D2. Needs the dm-control extra.
model:
  class_path: DDPG
  init_args:
    actor: {class_path: LSTM, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128], layer_norm: true}}}}
    critic: {class_path: LSTM, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128], layer_norm: true}}}}
    critic_head: {class_path: MLP, init_args: {hidden_sizes: [128, 128], layer_norm: true}}
    lr: 1e-3
    critic_lr: 2e-3
    critic_memory_lr: 4e-5
    schedule: linear
    burn_in: 1
    sequence_length: 2
    n_steps: 3
    gamma: 0.97
    prioritized: true
    priority_alpha: 0.4
    priority_beta: 0.6
    batch_size: 64
    tau: 0.03
    noise_std: 0.3
    output_penalty: 1e-3
    updates_per_frame: 0.25
    rollout_steps: 16
    prefill_frames: 4e3
    observation_scaling: running
    max_grad_norm: 40
    replay_size: 2.5e5
    compile: true
    normalize_rewards: false
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: dm_control/walker-run-v0
    action_repeat: 2
    num_envs: 16
    num_workers: 2
    refresh_interval: 2
    total_frames: 2.5e5
    frames_per_epoch: 2.5e4
    eval_episodes: 2
trainer:
  accelerator: auto
  default_root_dir: runs/ddpg/walker_run_r2d2
