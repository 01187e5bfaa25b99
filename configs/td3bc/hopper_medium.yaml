# The paper's sizes and rates. Needs the mujoco and offline extras, and downloads Minari's set, which is not D4RL's.
model:
  class_path: TD3BC
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [256, 256]}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [256, 256]}}
    batch_size: 256
    lr: 3e-4
    tau: 0.005
    compile: true
data:
  class_path: TrajectoryDataModule
  init_args:
    source: mujoco/hopper/medium-v0
    eval_env: Hopper-v5
trainer:
  accelerator: cpu
  max_steps: 1e6
  default_root_dir: runs/td3bc/hopper_medium
