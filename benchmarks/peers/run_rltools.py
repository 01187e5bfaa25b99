"""RLtools' PPO and SAC, which are C++ with MKL and step the same Python envs. Its build is kept, and not timed.

It clips no gradients and scales neither observations nor rewards.
"""

from typing import Any

from timing import Settings, Turns, main, use_one_thread


def measure(settings: Settings) -> None:
    use_one_thread()
    import rltools

    frames_per_step = settings["num_envs"] * settings["rollout_steps"]
    arguments = {
        "interface_name": settings["env"].replace("-", "_"),
        "enable_evaluation": False,
        "GAMMA": settings["gamma"],
        "OPTIMIZER_ALPHA": settings["lr"],
        "N_ENVIRONMENTS": settings["num_envs"],
        "STEP_LIMIT": settings["total_frames"] // frames_per_step,
        "EPISODE_STEP_LIMIT": make_env(settings).spec.max_episode_steps,
    }
    (width,) = set(settings["hidden_sizes"])
    for network in ("ACTOR", "CRITIC"):
        arguments[f"{network}_HIDDEN_DIM"] = width
        arguments[f"{network}_NUM_LAYERS"] = len(settings["hidden_sizes"]) + 1  # It counts the head.
        arguments[f"{network}_ACTIVATION_FUNCTION"] = settings["activation"].upper()
    arguments |= {"PPO": ppo_arguments, "SAC": sac_arguments}[settings["algorithm"]](settings)
    loop = getattr(rltools, settings["algorithm"])(lambda: make_env(settings), **arguments).State(settings["seed"])

    turns = Turns(settings)
    for frames in range(0, settings["total_frames"], frames_per_step):
        turns.mark(frames)
        loop.step()


def make_env(settings: Settings) -> Any:
    """Make the env with actions in [-1, 1], which RLtools needs."""
    import gymnasium as gym

    env = gym.make(settings["env"], disable_env_checker=True)
    env.reset(seed=settings["seed"])
    fits = (env.action_space.low == -1).all() and (env.action_space.high == 1).all()
    return env if fits else gym.wrappers.RescaleAction(env, -1, 1)


def ppo_arguments(settings: Settings) -> dict[str, Any]:
    return {
        "LAMBDA": settings["gae_lambda"],
        "EPSILON_CLIP": settings["clip_range"],
        "INITIAL_ACTION_STD": 1.0,
        "ACTION_ENTROPY_COEFFICIENT": 0.0,
        "N_EPOCHS": settings["update_epochs"],
        "BATCH_SIZE": settings["batch_size"],
        "ON_POLICY_RUNNER_STEPS_PER_ENV": settings["rollout_steps"],
    }


def sac_arguments(settings: Settings) -> dict[str, Any]:
    return {
        "ACTOR_BATCH_SIZE": settings["batch_size"],
        "CRITIC_BATCH_SIZE": settings["batch_size"],
        "ACTOR_POLYAK": 1 - settings["tau"],
        "CRITIC_POLYAK": 1 - settings["tau"],
        "N_WARMUP_STEPS": settings["random_frames"],
        "REPLAY_BUFFER_CAP": settings["replay_capacity"],
    }


if __name__ == "__main__":
    main(measure)
