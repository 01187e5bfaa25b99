# What `--search default` tries. An algorithm gets the ranges of all its base classes, for the arguments that it takes.
Algorithm:
  lr: {low: 3e-5, high: 3e-3, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
PPO:
  gae_lambda: {low: 0.8, high: 0.99}
  batch_size: [64, 128, 256]
  update_epochs: [4, 10, 20]
  clip_range: {low: 0.1, high: 0.3}
  entropy_weight: {low: 1e-5, high: 3e-2, log: true}
REINFORCE:
  lr: {low: 1e-4, high: 3e-2, log: true}
  episodes_per_update: {low: 1, high: 16, log: true}
  baseline: [false, true]
  entropy_weight: {low: 1e-5, high: 3e-2, log: true}
OffPolicyAlgorithm:
  lr: {low: 1e-4, high: 3e-3, log: true}
  batch_size: [64, 128, 256]
  tau: {low: 2e-3, high: 5e-2, log: true}
  n_steps: [1, 3, 5]
DDPG:
  noise_std: {low: 0.05, high: 0.5}
TD3:
  noise_std: {low: 0.05, high: 0.5}
Distill: {gamma: null, tau: null, n_steps: null, updates_per_frame: [0.125, 0.25, 0.5, 1]}
IQL:
  expectile: {low: 0.6, high: 0.95}
  beta: {low: 0.5, high: 10, log: true}
TD3BC:
  alpha: {low: 0.3, high: 30, log: true}
DQN:
  epsilon_end: {low: 0.01, high: 0.2, log: true}
  dueling: [false, true]
OfflineAlgorithm:
  batch_size: [64, 128, 256]
  weight_decay: {low: 1e-5, high: 1e-1, log: true}
DecisionTransformer:
  context_length: [5, 10, 20]
  dropout: {low: 0.0, high: 0.3}
Federated:
  merge_interval: {low: 10, high: 500, log: true}
