# DDPG with discrete actions: the critic's gradient reaches the actor through a Gumbel-softmax sample.
model:
  class_path: DDPG
  init_args:
    critic_lr: 2e-3
    schedule: linear
    gamma: 0.995
    n_steps: 5
    tau: 0.05
    output_penalty: 0.03
    epsilon_start: 1.0
    epsilon_end: 0.1
    updates_per_frame: 0.25
    observation_scaling: running
    compile: true
    normalize_rewards: false
    prefill_frames: 1000
    epsilon_hold: 1
data:
  class_path: RolloutDataModule
  init_args:
    env: CartPole-v1
    num_envs: 4
    total_frames: 6e4
trainer:
  accelerator: cpu
  default_root_dir: runs/ddpg/cartpole
