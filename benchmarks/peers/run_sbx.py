"""SBX's PPO, in JAX. The warm-up includes its compilation."""

import os

from sb3_family import ppo_arguments, train_in_turns
from timing import Settings, main, use_one_thread


def hold_jax_to_one_thread() -> None:
    """XLA has thread pools of its own and computes while Python goes on. Pinning to one core covers what flags miss."""
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_CPU_ENABLE_ASYNC_DISPATCH="false",
        XLA_FLAGS="--xla_cpu_multi_thread_eigen=false",
        NPROC="1",
    )
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def measure(settings: Settings) -> None:
    use_one_thread()
    hold_jax_to_one_thread()
    import jax
    from sbx import PPO

    network = {"net_arch": settings["hidden_sizes"], "activation_fn": getattr(jax.nn, settings["activation"])}
    train_in_turns(PPO("MlpPolicy", policy_kwargs=network, **ppo_arguments(settings)), settings)


if __name__ == "__main__":
    main(measure)
