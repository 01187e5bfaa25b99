# Recurrent distributed DDPG in the manner of R2D2. Needs the dm-control extra.
model:
  class_path: DDPG
  init_args:
    actor: {class_path: LSTM, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128], layer_norm: true}}}}
    critic: {class_path: LSTM, init_args: {hidden_size: 64, before: {class_path: MLP, init_args: {hidden_sizes: [128], layer_norm: true}}}}
    lr: 5e-4
    critic_lr: 1e-3
    burn_in: 20
    sequence_length: 40
    n_steps: 5
    gamma: 0.997
    prioritized: true
    priority_alpha: 0.9
    priority_beta: 0.6
    batch_size: 32
    target_interval: 500
    noise_std: 0.3
    output_penalty: 1e-2
    updates_per_frame: 0.15
    rollout_steps: 50
    prefill_frames: 4e3
    observation_scaling: running
    max_grad_norm: 40
    replay_size: 2e5
    compile: true
data:
  class_path: RolloutDataModule
  init_args:
    env: dm_control/walker-run-v0
    action_repeat: 4
    num_workers: 2
    refresh_interval: 2
    total_frames: 5e4
    frames_per_epoch: 5e3
    eval_episodes: 3
trainer:
  accelerator: auto
  default_root_dir: runs/ddpg/walker_run_r2d2
