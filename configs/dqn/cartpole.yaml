model:
  class_path: DQN
  init_args:
    n_steps: 5
    gamma: 0.995
    observation_scaling: running
    rollout_steps: 4
    normalize_rewards: false
    critic: {class_path: MLP, init_args: {hidden_sizes: [128, 128]}}
    prefill_frames: 1000
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: CartPole-v1
    num_envs: 4
    total_frames: 8e4
    frames_per_epoch: 8e3
trainer:
  accelerator: cpu
  default_root_dir: runs/dqn/cartpole
