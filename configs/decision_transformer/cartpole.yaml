# Needs no download. Record its data first, from a policy that acts at random most of the time:
#   lightning-rl fit --config ppo/cartpole
#   lightning-rl collect runs/ppo/cartpole/checkpoints/best.ckpt --output runs/data/cartpole.pkl \
#       --episodes 500 --noise 0.6 --max_episode_steps 200
model:
  class_path: DecisionTransformer
  init_args:
    target_returns: [200, 100, 50]
    context_length: 10
    hidden_size: 64
    num_layers: 2
    max_timestep: 200
    lr: 1e-3
    schedule: cosine
data:
  class_path: TrajectoryDataModule
  init_args:
    source: runs/data/cartpole.pkl
    eval_env: CartPole-v1
    eval_max_episode_steps: 200
    updates_per_epoch: 500
trainer:
  accelerator: cpu
  max_steps: 1500
  default_root_dir: runs/decision_transformer/cartpole
