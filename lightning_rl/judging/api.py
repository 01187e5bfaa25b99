"""`lightning_rl.evaluate`: from policies and an env to their episodes, and from those to a ranking."""

import functools
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_rl.data.evaluation import Evaluator
from lightning_rl.data.playing import by_episode
from lightning_rl.data.rules import Rule
from lightning_rl.envs.episodes import SUCCESS, Episode
from lightning_rl.envs.lookup import WrapperLike
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import UsageError, check_count
from lightning_rl.judging.candidates import Candidate, PolicyLike, by_name, open_candidate
from lightning_rl.judging.grid import Point, grid_points
from lightning_rl.judging.task import Task
from lightning_rl.memory import require_episodes
from lightning_rl.policy import Policy
from lightning_rl.policy.actors import Actors, RandomActor
from lightning_rl.policy.wrappers import name_wrapper
from lightning_rl.results.evaluations import Comparison, Played, rank
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces


def evaluate(
    policy: PolicyLike | Sequence[PolicyLike] | Mapping[str, PolicyLike],
    env: Any = None,
    episodes: int = 100,
    seed: int = 0,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    grid: Mapping[str, Collection[Any]] | None = None,
    info_keys: Sequence[str] = (),
    cost: str | None = None,
    wrappers: Sequence[WrapperLike] | Mapping[str, Sequence[WrapperLike]] | None = None,
    max_episode_steps: int | None = None,
    drop_observations: Sequence[str] | None = None,
    fixed_agents: dict[str, Any] | None = None,
    stochastic: bool = False,
    target_return: float | None = None,
    num_envs: int = 20,
) -> Any:
    """Play policies on the same seeded episodes, and return what each scored, with 95% intervals.

    A mean, and a paired difference of means, has a t interval. A rate is any metric but `length` whose values are all 0
    or 1 for all policies. It has Clopper and Pearson's interval, so 100 successes in 100 episodes give 0.96 to 1, and a
    difference of rates has Bonett and Price's. The differences' intervals are widened to hold for all pairs of policies
    at once (Bonferroni), for each metric and each combination of a grid.

    An episode starts alike for all policies if the env draws from the seed of its `reset`, or is a batch that is seeded
    as a whole. Otherwise the intervals still hold, but those of the differences are wider. With `action_repeat`, a
    policy's `length` counts its actions, and so has no difference from a policy with another.

    Your own code gets the env's whole observation, and in a vector env or a TorchRL env one env's row as numpy values
    of float32's precision. With many agents it plays each in turn. An action outside the env's space is refused, and
    one that only the mask forbids is passed on with a warning. The copies of an object share its random generators, so
    their draws differ. An object that has a `reset` and cannot be copied plays with `num_envs=1`. A `Policy` acts as it
    was loaded, and its own memory is not touched.

    Args:
        policy: A checkpoint, a run's folder, a model, a `Policy`, "random", or a function from one raw observation to
            an action. An object is copied for each episode, and reset if it has a `reset` method. Several policies go
            in a list, or in a dict by name.
        env: Any env that a `RolloutDataModule` takes, which is played with only the `env_kwargs` given here. A
            DataModule stands for the env that it evaluates in, gives all policies its `wrappers`, and is the way to
            give `teams`. By default it is the one that the checkpoints' runs were evaluated in, with its arguments,
            step limit, opponents and `info_keys`.
        episodes: How many each policy plays.
        seed: Picks the episodes. Training saw none of them.
        env_kwargs: Keyword arguments for the env.
        grid: Values for the env's arguments. Every combination, up to 1,000, is played from the same seeds and ranked
            apart.
        info_keys: Entries of `info` to report, as "key", "key:sum" or "key:mean".
        cost: The entry of `info` whose mean over all steps is reported as "cost". By default it is that of the runs.
            With "" there is none.
        wrappers: A list for all policies, or lists by a policy's name. By default a trained policy has those that it
            was trained under, and a function has none.
        max_episode_steps: A step limit, in place of the env's own.
        drop_observations: Parts of the observation that no network can take, such as text.
        fixed_agents: Who plays some agents in the policy's place, as `eval_fixed_agents` says in training.
        stochastic: Whether trained policies sample their actions.
        target_return: The return to ask a Decision Transformer for.
        num_envs: How many envs play side by side. Another number gives other episodes.

    Returns:
        An `Evaluation`. For several policies or a grid, a `Comparison`, which is a list of them with the best first.
    """
    given: Any = policy
    several = isinstance(given, list | tuple | Mapping)
    require_episodes(check_count("episodes", episodes), "episodes")
    seed = check_count("seed", seed, low=0)
    contest = Contest(int(episodes), seed, check_count("num_envs", num_envs), stochastic, target_return)
    points = grid_points(grid)
    if not isinstance(env_kwargs, Mapping | None):
        raise UsageError(f"env_kwargs must be a dict of keyword arguments, not {env_kwargs!r}.")
    candidates = [open_candidate(name, each, env) for name, each in by_name(given if several else [given]).items()]
    kwargs = {**(env_kwargs or {}), **points[0].kwargs}
    task = Task(env, kwargs, wrappers, max_episode_steps, drop_observations, info_keys, fixed_agents, cost)
    results = contest.compare(candidates, task.makers(candidates), points)
    return results if several or grid is not None else results[0]


@dataclass(frozen=True)
class Contest:
    """Which episodes every policy plays, and how. `evaluate` explains the fields."""

    episodes: int
    seed: int
    num_envs: int
    stochastic: bool = False
    target_return: float | None = None

    def compare(
        self, candidates: Sequence[Candidate], makers: Sequence[EnvMaker], points: Sequence[Point]
    ) -> Comparison:
        """Play each policy in its env at every point of a grid."""
        if self.target_return is not None and not any(map(self._settings_for, candidates)):
            raise UsageError("target_return is for a Decision Transformer, and there is none. Leave it out.")
        entries = list(zip(candidates, makers, strict=True))
        if len(entries) * len(points) > 1:  # A fault should show before anything has been played.
            for point in points:
                for candidate, maker in entries:
                    with closing(self._evaluator(candidate, maker, point)) as evaluator:
                        evaluator.try_envs()
        entries.sort(key=lambda entry: not isinstance(entry[0].policy, Rule))  # And so should a rule's bad action.
        results = Comparison()
        for point in points:
            played = {candidate.name: self._play(candidate, maker, point) for candidate, maker in entries}
            results += rank(_with_failures([played[each.name] for each in candidates]), makers[0].name, point.shown)
        return results

    @property
    def _env_seed(self) -> int:
        return derive_seed(self.seed, "after training")

    def _evaluator(self, candidate: Candidate, maker: EnvMaker, point: Point) -> Evaluator:
        maker = replace(maker, kwargs={**maker.kwargs, **point.kwargs})
        check = functools.partial(_check_fits, candidate, maker.name)
        return Evaluator(maker, self.episodes, check, most_envs=self.num_envs, env_seed=self._env_seed)

    def _settings_for(self, candidate: Candidate) -> dict[str, float]:
        policy = candidate.policy
        takes_target = isinstance(policy, Policy) and any("target_return" in x.settings for x in policy.actors)
        return {"target_return": self.target_return} if takes_target and self.target_return is not None else {}

    def _play(self, candidate: Candidate, maker: EnvMaker, point: Point) -> Played:
        with closing(self._evaluator(candidate, maker, point)) as evaluator:
            spaces = evaluator.envs().spaces
            columns = by_episode(self._episodes(candidate, evaluator), spaces)
        return Played(candidate.name, columns, spaces.action_repeat, _notes(candidate))

    def _episodes(self, candidate: Candidate, evaluator: Evaluator) -> list[Episode]:
        policy = candidate.policy
        if not isinstance(policy, Policy):
            return evaluator.play_alike(policy or Actors(map(RandomActor, evaluator.spaces.groups)), self._env_seed)
        explore = self.stochastic or not policy.deterministic
        return evaluator.play_alike(
            policy.actors, self._env_seed, policy.device, self._settings_for(candidate), explore
        )


def _check_fits(candidate: Candidate, env: str, spaces: Spaces) -> None:
    trained = candidate.spaces
    if trained is None or isinstance(candidate.policy, Rule):
        return
    if trained.multi_agent and spaces.multi_agent and len(trained.groups) != len(spaces.groups):
        raise UsageError(
            f"{candidate.name} acts for {trained}, but {env} has {spaces}. If it was trained with teams or "
            "fixed_agents, evaluate it in its run's env, which a checkpoint or the DataModule gives."
        )
    trained.check_fits(spaces, candidate.name, env)


def _with_failures(played: Sequence[Played]) -> Sequence[Played]:
    """An env may tell of success only when there is one, so a policy that never heard of it has always failed."""
    if not any(SUCCESS in each.columns for each in played):
        return played
    failures = np.zeros_like(played[0].columns["return"])
    return [replace(each, columns={**each.columns, SUCCESS: each.columns.get(SUCCESS, failures)}) for each in played]


def _notes(candidate: Candidate) -> tuple[str, ...]:
    spaces = candidate.spaces
    notes = []
    if spaces and spaces.wrappers:
        notes.append(f"{candidate.name} was trained under {', '.join(map(name_wrapper, spaces.wrappers))}.")
    if spaces and spaces.action_repeat > 1:
        notes.append(
            f"{candidate.name} holds each action for {spaces.action_repeat} steps, which its length counts as one."
        )
    return tuple(notes)
