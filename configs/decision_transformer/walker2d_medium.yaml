# Needs the mujoco and offline extras. Downloads Minari's set, which is not D4RL's. For D4RL's own file, add
#   --data.source walker2d_medium-v2.hdf5
model:
  class_path: DecisionTransformer
  init_args:
    target_returns: [5000, 2500]
    return_scale: 1000
    compile: true
data:
  class_path: TrajectoryDataModule
  init_args:
    source: mujoco/walker2d/medium-v0
    eval_env: Walker2d-v5
trainer:
  accelerator: auto
  max_steps: 100000
  default_root_dir: runs/decision_transformer/walker2d_medium
