# The falling learning rate keeps the final policy from wandering off.
model:
  class_path: DQN
  init_args:
    schedule: linear
    n_steps: 5
    epsilon_end: 0.02
    rollout_steps: 4
data:
  class_path: RolloutDataModule
  init_args:
    env: CartPole-v1
    num_envs: 4
    total_frames: 6e4
    frames_per_epoch: 6e3
trainer:
  default_root_dir: runs/dqn/cartpole
