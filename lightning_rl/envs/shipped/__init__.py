"""The envs that ship with the library. Importing this package registers them with Gymnasium."""

import gymnasium as gym

gym.register(
    "lightning_rl/CartPoleNoVelocity-v0",
    entry_point=f"{__name__}.hidden_velocity:CartPoleNoVelocity",
    max_episode_steps=500,
    reward_threshold=475.0,
)
gym.register(
    "lightning_rl/PendulumNoVelocity-v0",
    entry_point=f"{__name__}.hidden_velocity:PendulumNoVelocity",
    max_episode_steps=200,
)
gym.register(
    "lightning_rl/ObstacleCartPole-v0",
    entry_point=f"{__name__}.obstacle_cartpole:ObstacleCartPole",
    max_episode_steps=200,
)
gym.register(
    "lightning_rl/HalfCheetahMass-v0",
    entry_point=f"{__name__}.body_masses:half_cheetah",
    max_episode_steps=1000,
)
gym.register("lightning_rl/KeyToDoor-v0", entry_point=f"{__name__}.key_to_door:KeyToDoor")
