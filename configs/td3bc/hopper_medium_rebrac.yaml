# With ReBRAC's additions: deeper networks, LayerNorm in the critics, large batches, and a penalty of the critics' own.
# Needs the mujoco and offline extras, and downloads Minari's set, which is not D4RL's.
model:
  class_path: TD3BC
  init_args:
    actor: {class_path: MLP, init_args: {hidden_sizes: [256, 256, 256]}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [256, 256, 256], layer_norm: true}}
    alpha: 33  # In ReBRAC's terms an actor penalty of 0.01, summed over the 3 actions.
    critic_penalty: 0.01
    normalize_rewards: false
    batch_size: 1024
    tau: 0.005
    compile: true
data:
  class_path: TrajectoryDataModule
  init_args:
    source: mujoco/hopper/medium-v0
    eval_env: Hopper-v5
trainer:
  accelerator: auto
  max_steps: 1e6
  default_root_dir: runs/td3bc/hopper_medium_rebrac
