# Fetch the key, open the door and reach the goal. The mission is always the same sentence, and is left out.
# Needs the gridworlds extra.
model:
  class_path: PPO
  init_args:
    encoder: {class_path: CNN, init_args: {layers: [[16, 2, 1]], hidden_sizes: [64]}}
    actor: {class_path: MLP, init_args: {hidden_sizes: [64], activation: tanh}}
    critic: {class_path: MLP, init_args: {hidden_sizes: [64], activation: tanh}}
    lr: 2e-3
    rollout_steps: 64
    batch_size: 256
    update_epochs: 6
    entropy_weight: 0.002
    center_rewards: false
data:
  class_path: RolloutDataModule
  init_args:
    env: MiniGrid-DoorKey-5x5-v0
    drop_observations: [mission]
    num_envs: 16
    total_frames: 1.5e5
    frames_per_epoch: 5e4
trainer:
  accelerator: cpu
  default_root_dir: runs/ppo/minigrid_doorkey
