"""What Stable-Baselines3, sb3-contrib and SBX share: envs, PPO's arguments and the way to train."""

from typing import Any

from timing import Settings, Turns


def make_envs(settings: Settings, num_envs: int, seed: int) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = make_vec_env(settings["env"], num_envs, seed=seed)
    observations, rewards = settings["normalize_observations"], settings["normalize_rewards"]
    if observations or rewards:
        return VecNormalize(envs, norm_obs=observations, norm_reward=rewards, gamma=settings.get("gamma", 0.99))
    return envs


def common_arguments(settings: Settings) -> dict[str, Any]:
    return {
        "env": make_envs(settings, settings["num_envs"], settings["seed"]),
        "learning_rate": settings["lr"],
        "gamma": settings["gamma"],
        "batch_size": settings["batch_size"],
        "seed": settings["seed"],
        "device": "cpu",
    }


def ppo_arguments(settings: Settings) -> dict[str, Any]:
    return common_arguments(settings) | {
        "n_steps": settings["rollout_steps"],
        "n_epochs": settings["update_epochs"],
        "gae_lambda": settings["gae_lambda"],
        "clip_range": settings["clip_range"],
        "max_grad_norm": settings["max_grad_norm"],
    }


def torch_network(settings: Settings) -> dict[str, Any]:
    from torch import nn

    activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[settings["activation"]]
    return {"net_arch": settings["hidden_sizes"], "activation_fn": activation}


def train_in_turns(model: Any, settings: Settings) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    turns = Turns(settings)

    class Marks(BaseCallback):
        def _on_rollout_start(self) -> None:
            turns.mark(model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    model.learn(settings["total_frames"], Marks())
