# Needs the mujoco extra.
model:
  class_path: TD3
  init_args:
    gamma: 0.99
    actor: {class_path: MLP, init_args: {hidden_sizes: [256, 256]}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [256, 256]}}
    lr: 3e-4
    batch_size: 128
    prefill_frames: 1e4
    tau: 0.005
    noise_std: 0.1
    rollout_steps: 16
    compile: true
    normalize_rewards: false
    schedule: constant
    epsilon_hold: 1
    noise: gaussian
    n_steps: 1
    output_penalty: 0
    observation_scaling: bounds
data:
  class_path: RolloutDataModule
  init_args:
    env: HalfCheetah-v5
    total_frames: 2e5
    eval_episodes: 3
    frames_per_epoch: 2e4
trainer:
  accelerator: auto
  default_root_dir: runs/td3/halfcheetah
