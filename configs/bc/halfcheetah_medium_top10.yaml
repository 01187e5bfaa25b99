# Needs the mujoco and offline extras. Downloads Minari's set, which is not D4RL's. For D4RL's own file, add
#   --data.source halfcheetah_medium-v2.hdf5
model:
  class_path: BC
  init_args:
    compile: true
data:
  class_path: TrajectoryDataModule
  init_args:
    source: mujoco/halfcheetah/medium-v0
    eval_env: HalfCheetah-v5
    top_fraction: 0.1
trainer:
  accelerator: auto
  max_steps: 100000
  default_root_dir: runs/bc/halfcheetah_medium_top10
