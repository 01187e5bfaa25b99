# DDPG with discrete actions: the critic's gradient reaches the actor through a Gumbel-softmax sample.
# Without a high epsilon it learns several times more slowly.
model:
  class_path: DDPG
  init_args:
    critic_lr: 2e-3
    schedule: linear
    n_steps: 3
    tau: 0.05
    output_penalty: 0.03
    epsilon_start: 1.0
    epsilon_end: 0.3
    updates_per_frame: 0.25
    observation_scaling: running
data:
  class_path: RolloutDataModule
  init_args:
    env: CartPole-v1
    num_envs: 4
    total_frames: 3e4
trainer:
  accelerator: cpu
  default_root_dir: runs/ddpg/cartpole
