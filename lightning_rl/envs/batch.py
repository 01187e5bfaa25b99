"""A batch of envs of any kind: a backend, followed by the stages that make its steps those of a rollout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lightning_rl.envs.arrays import Array
from lightning_rl.envs.attributes import Attributes
from lightning_rl.envs.backends.base import Backend, SelfPlay
from lightning_rl.envs.episodes import Progress
from lightning_rl.envs.old_api import explain_old_api
from lightning_rl.envs.reward_wrappers import Statistics
from lightning_rl.envs.stages import (
    ACTION,
    Costs,
    EarlyLimit,
    Endings,
    EpisodeStatistics,
    FiniteChecks,
    RewardFunction,
    Rewards,
    Stacking,
)
from lightning_rl.errors import RunError
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces
from lightning_rl.tensors import Arrays, Key


class StepWatcher(Protocol):
    """Looks at each step before any env is reset, and may add entries to its outcome."""

    @property
    def shapes(self) -> Mapping[Key, tuple[int, ...]]:
        """The shape of each entry that it adds, for one env."""

    def note(self, envs: "Envs") -> Arrays:
        """Return those entries for the step that has just been taken."""


class Envs:
    """Steps envs together and resets each one as it ends.

    Arrays are `[envs, (agents), ...]` under a rollout's keys, and are overwritten in place. For envs that live in
    tensors they are tensors too. The host then reads from them once a step, to learn which episodes ended and whether
    all numbers were finite.

    Args:
        reward_fn: Turns the env's rewards into those that are trained on.
        frames_per_step: The frames that the whole run gains while these envs take a step, if it has others too.
        asked_steps: The step limit that the user asked for. A shorter one of the env's own is warned of.
        self_play: The policy, for envs in which it meets itself.
        spaces: The backend's, with the privileged parts and the cost, of which a backend knows nothing.

    Attributes:
        seen: What the agents see now: a rollout's top-level entries.
        outcome: What the last step led to: the entries under "next". At an episode's end, the final observation.
        progress: The frames so far, and the number and length of each env's episode.
        statistics: The results of episodes.
        attributes: Reaches the envs' attributes and methods.
    """

    def __init__(
        self,
        backend: Backend,
        reward_fn: RewardFunction | None = None,
        frames_per_step: int | None = None,
        asked_steps: int | None = None,
        self_play: SelfPlay | None = None,
        watcher: StepWatcher | None = None,
        spaces: Spaces | None = None,
    ) -> None:
        traits = replace(backend.traits, spaces=spaces or backend.traits.spaces)
        buffers = backend.buffers
        self.backend = backend
        self.traits = traits
        self.progress = Progress(traits.num_envs, frames_per_step or traits.num_envs)
        self.attributes = Attributes(backend, self.progress)

        self._checks = FiniteChecks(traits, buffers, self.progress)
        self._stacking = Stacking(traits, buffers)
        self._rewards = Rewards(traits, buffers, self._checks, reward_fn)
        self._endings = Endings(traits, buffers)
        self.seen = self._endings.seen | self._rewards.seen | self._stacking.seen
        self.outcome = self._endings.outcome | self._rewards.outcome | self._stacking.outcome
        self.statistics = EpisodeStatistics(backend, self.progress, self.seen)
        self._costs = None
        if traits.spaces.cost:
            self._costs = Costs(backend, traits.spaces.cost, self._checks, self.seen)
            self.outcome |= self._costs.outcome

        self._watcher = watcher
        if watcher is not None:
            self.outcome |= {key: buffers.zeros(shape, np.float32) for key, shape in watcher.shapes.items()}
        self._early_limit = EarlyLimit(backend, asked_steps) if asked_steps and traits.device is None else None
        self._self_play = self_play
        self._cut_at = traits.cut_at
        self._everyone = np.arange(traits.num_envs)
        self._actions = [(x.key("action"), x.action, x.action.reals is not None) for x in traits.spaces.groups]
        self._arrays = buffers.arrays
        self._multi_agent = traits.spaces.multi_agent

    @property
    def name(self) -> str:
        """The env's name in messages."""
        return self.traits.name

    @property
    def spaces(self) -> Spaces:
        """The observations, actions and agents."""
        return self.traits.spaces

    @property
    def num_envs(self) -> int:
        """How many envs there are."""
        return self.traits.num_envs

    def start(
        self, seed: int, first_number: int = 0, self_play: SelfPlay | None = None, longest: int | None = None
    ) -> None:
        """Start the first episodes. Each episode's seed follows from `seed`, its env and its number.

        Args:
            first_number: Where several batches share episodes out, the number of this one's first. The seats of a game
                are taken in turn by these numbers.
            self_play: The policy from here on, if it is another than before.
            longest: Where to cut the episodes of envs that have no step limit.
        """
        self._self_play = self_play or self._self_play
        self._cut_at = self.traits.cut_at if self.traits.step_limit else longest
        self.progress.start(seed, first_number)
        self._prepare_backend(seed)
        self.reset()

    def start_again(self, occasion: str, reward_statistics: list[Statistics]) -> None:
        """Give up the episodes in progress, and go on with new ones that the run has not seen."""
        self._prepare_backend(derive_seed(self.progress.seed, occasion, self.progress.frames))
        self.backend.load_reward_statistics(reward_statistics)
        self.reset()

    def _prepare_backend(self, seed: int) -> None:
        if self._self_play is not None:  # The backend of a user's only env also serves other `Envs`.
            self.backend.play_as(self._self_play)
        self.backend.reseed(seed)

    def reset(self, indices: np.ndarray | None = None) -> None:
        """Start new episodes in these envs, or in all."""
        indices = self._everyone if indices is None else indices
        self.backend.reset(indices, self.progress.starts(indices))
        self._begin(indices)

    def step(self, actions: Mapping[Key, Array], active: np.ndarray | None = None, in_env_units: bool = False) -> None:
        """Apply each group's "action", given in policy units unless `in_env_units` says otherwise.

        Args:
            active: The indices of the envs whose results matter. The other rows hold nothing of meaning.
        """
        active = self._everyone if active is None else active
        sent = self._to_send(actions, in_env_units)
        try:
            self.backend.step(sent, active)
        except (ValueError, RunError) as error:
            explain_old_api(error, self.name)
            raise
        self.progress.step()
        self._checks.check(self._checks.step)
        self._stacking.step()
        self._rewards.step()
        if self._costs is not None:
            self._costs.step(active)
        self.statistics.step()
        self._endings.step(self.backend.elapsed(self.progress.lengths) >= self._cut_at if self._cut_at else None)
        if self._multi_agent:
            self._stacking.follow_agents(self.seen, self.backend.farewells())
            self.statistics.follow_agents()

        done = self._endings.done
        if self.traits.device is not None:
            done = self._checks.read(done)
        if self._watcher is not None:
            for key, values in self._watcher.note(self).items():
                self.outcome[key][:] = self._arrays.of(values)
        (ended,) = done.nonzero()
        if len(ended):
            self._finish(ended, active)

    def _to_send(self, actions: Mapping[Key, Array], in_env_units: bool) -> list[Array]:
        sent = []
        for key, space, has_reals in self._actions:
            action = self._arrays.of(actions[key]) if in_env_units else self._arrays.to_env(space, actions[key])
            if has_reals:
                self._checks.check([(ACTION, action)])
            sent.append(action if self.traits.steps_as_a_batch else space.one_by_one(action))
        return sent

    def _finish(self, ended: np.ndarray, active: np.ndarray) -> None:
        """Record the episodes that have just ended, and start the next."""
        wanted = ended
        if len(active) < self.num_envs:
            wanted = np.array(sorted(set(ended.tolist()).intersection(active.tolist())), int)
        restarted = ended if self.traits.steps_as_a_batch else wanted
        if not len(restarted):  # An env that is not stepped keeps its last flags.
            return
        if self._early_limit is not None:
            self._early_limit.note(wanted, self.progress.lengths)
        self.statistics.record(self.backend.real_endings(wanted))
        self.backend.restart(restarted, self.progress.starts(restarted))
        self._begin(restarted)

    def _begin(self, indices: np.ndarray) -> None:
        rows = self.backend.buffers.rows(indices)
        self.progress.begin(indices)
        self._checks.check(self._checks.frame)
        self._stacking.begin(rows)
        self._rewards.begin(rows)
        self._endings.begin(rows)
        self.statistics.begin(rows)

    def close(self) -> None:
        """Release the envs, unless they are the user's own instance."""
        if not self.traits.user_owned:
            self.backend.close()


@dataclass(frozen=True)
class Probe:
    """The facts that a collector is chosen and set up by.

    Attributes:
        own_batch: The number of envs, if the env is a batch that keeps its own size. Otherwise it is 0.
        in_tensors: Whether the env lives in tensors, and not in numpy.
        seen: The keys of `Envs.seen`.
        outcome: The keys of `Envs.outcome`.
        step_bytes: The size of one env's entries at one step.
        metric_names: All names that an episode's `info` may have.
        plays_itself: As for `EnvTraits`.
        is_instance: Whether the env is the user's only one.
        best_metric: The evaluation's metric that picks the best checkpoint, unless the user names one.
        step_limit: As for `EnvTraits`.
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
    step_limit: int | None

    @classmethod
    def of(cls, envs: Envs) -> "Probe":
        """Describe envs that were asked to be one."""
        traits = envs.traits
        has_own_size = traits.num_envs > 1 or traits.keeps_its_size
        all_bytes = sum(values.nbytes for values in (*envs.seen.values(), *envs.outcome.values()))
        return cls(
            spaces=traits.spaces,
            own_batch=traits.num_envs if has_own_size else 0,
            in_tensors=traits.device is not None,
            seen=tuple(envs.seen),
            outcome=tuple(envs.outcome),
            step_bytes=all_bytes // traits.num_envs,
            metric_names=tuple(envs.statistics.metric_names),
            plays_itself=traits.plays_itself,
            is_instance=traits.user_owned,
            best_metric=traits.scoreboard.best_metric if traits.scoreboard else "return",
            step_limit=traits.step_limit,
        )
