"""Stable-Baselines3: in turns, as a whole run, until it reaches a `target_return`, or with its `defaults`."""

import statistics
import time
from typing import Any

from sb3_family import common_arguments, make_envs, ppo_arguments, torch_network, train_in_turns
from timing import Settings, main, use_one_thread


def measure(settings: Settings) -> dict[str, Any] | None:
    if "target_return" in settings:
        return time_to_return(settings)
    use_one_thread()
    if settings.get("defaults"):
        return with_defaults(settings)
    build = {"PPO": ppo, "DDPG": deterministic, "TD3": deterministic, "DQN": dqn}[settings["algorithm"]]
    model = build(settings)
    if "lap_seconds" in settings:
        return train_in_turns(model, settings)
    model.learn(settings["total_frames"])
    return {"return": statistics.mean(episode["r"] for episode in list(model.ep_info_buffer)[-10:])}


def ppo(settings: Settings) -> Any:
    from stable_baselines3 import PPO

    return PPO("MlpPolicy", policy_kwargs=torch_network(settings), **ppo_arguments(settings))


def deterministic(settings: Settings) -> Any:
    import numpy as np
    import stable_baselines3
    from stable_baselines3.common.noise import NormalActionNoise

    arguments = replay_arguments(settings)
    shape = arguments["env"].action_space.shape
    noise = NormalActionNoise(np.zeros(shape), np.full(shape, settings["exploration_noise"]))
    algorithm = getattr(stable_baselines3, settings["algorithm"])
    return algorithm("MlpPolicy", tau=settings["tau"], action_noise=noise, **arguments)


def dqn(settings: Settings) -> Any:
    from stable_baselines3 import DQN

    return DQN(
        "MlpPolicy",
        target_update_interval=settings["target_interval_frames"],
        exploration_initial_eps=settings["epsilon"],
        exploration_final_eps=settings["epsilon"],
        max_grad_norm=settings["max_grad_norm"],
        **replay_arguments(settings),
    )


def replay_arguments(settings: Settings) -> dict[str, Any]:
    return common_arguments(settings) | {
        "buffer_size": settings["replay_capacity"],
        "learning_starts": settings["random_frames"],
        "train_freq": settings["rollout_steps"],
        "n_steps": settings.get("n_steps", 1),
        "gradient_steps": settings["updates_per_rollout"],
        "policy_kwargs": torch_network(settings),
    }


def with_defaults(settings: Settings) -> dict[str, Any]:
    """Train an algorithm with no arguments but its seed, and score its last weights on fresh episodes."""
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    started = time.process_time()
    algorithm = getattr(stable_baselines3, settings["algorithm"])
    model = algorithm("MlpPolicy", settings["env"], seed=settings["seed"], device="cpu")
    model.learn(settings["total_frames"])
    cpu_seconds = time.process_time() - started
    envs = make_vec_env(settings["env"], 1, seed=settings["seed"] + 10_000)
    mean, _ = evaluate_policy(model, envs, settings["episodes"], deterministic=True)
    return {
        "return": float(mean),
        "frames": model.num_timesteps,
        "cpu_seconds": round(cpu_seconds, 1),
        "version": stable_baselines3.__version__,
    }


def time_to_return(settings: Settings) -> dict[str, Any]:
    """Train PPO with its default arguments on one env, until a deterministic evaluation reaches the target.

    The thread count is left to the caller's environment. `seconds` includes `eval_seconds`, and not the imports.
    `curve` holds [frames, seconds, return] for each evaluation.
    """
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import sync_envs_normalization

    started, cpu_started = time.perf_counter(), time.process_time()
    envs = make_envs(settings, 1, settings["seed"])
    eval_envs = make_envs(settings, 1, settings["seed"] + 10_000)
    model = PPO("MlpPolicy", envs, seed=settings["seed"], device="cpu")
    normalized = model.get_vec_normalize_env() is not None
    if normalized:
        eval_envs.training = eval_envs.norm_reward = False
    curve, eval_seconds, reached = [], 0.0, False
    while not reached and model.num_timesteps < settings["max_frames"]:
        model.learn(settings["eval_interval_frames"], reset_num_timesteps=False)
        eval_started = time.perf_counter()
        if normalized:
            sync_envs_normalization(envs, eval_envs)
        score = float(evaluate_policy(model, eval_envs, settings["eval_episodes"], deterministic=True)[0])
        eval_seconds += time.perf_counter() - eval_started
        curve.append([model.num_timesteps, time.perf_counter() - started, score])
        reached = score >= settings["target_return"]
    return {
        "reached": reached,
        "frames": model.num_timesteps,
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "eval_seconds": eval_seconds,
        "curve": curve,
    }


if __name__ == "__main__":
    main(measure)
