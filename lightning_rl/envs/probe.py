"""What a look at an env shows, kept after the env is closed."""

from dataclasses import dataclass

from lightning_rl.envs.base import Envs
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import Key


@dataclass(frozen=True)
class Probe:
    """The facts that a collector is chosen and set up by.

    Attributes:
        own_batch: The number of envs, if the env is a batch that keeps its own size. Otherwise it is 0.
        in_tensors: Whether the env lives in tensors, and not in numpy.
        seen: The keys of `Envs.seen`.
        outcome: The keys of `Envs.outcome`.
        step_bytes: The size of one env's entries at one step.
        metric_names: As for `Envs`.
        plays_itself: As for `Envs`.
        is_instance: Whether the env is the user's only one.
        best_metric: The evaluation's metric that picks the best checkpoint, unless the user names one.
    """

    spaces: Spaces
    own_batch: int
    in_tensors: bool
    seen: tuple[Key, ...]
    outcome: tuple[Key, ...]
    step_bytes: int
    metric_names: tuple[str, ...]
    plays_itself: bool
    is_instance: bool
    best_metric: str

    @classmethod
    def of(cls, envs: Envs) -> "Probe":
        """Describe envs that were asked to be one."""
        size = sum(values.nbytes for values in (*envs.seen.values(), *envs.outcome.values())) // envs.num_envs
        own_batch = envs.num_envs if envs.num_envs > 1 or envs.keeps_its_size else 0
        best_metric = envs.scoreboard.best_metric if envs.scoreboard else "return"
        entries = (tuple(envs.seen), tuple(envs.outcome), size, tuple(envs.metric_names))
        return cls(
            envs.spaces, own_batch, envs.device is not None, *entries, envs.plays_itself, envs.borrowed, best_metric
        )
