"""Scoring a policy in envs of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from lightning_rl.data.env_control import EnvControl
from lightning_rl.data.playing import (
    as_arrays_by_role,
    metric_names,
    play,
    play_rule,
    record_agents,
    shares,
    warn_of_missing_infos,
)
from lightning_rl.data.rules import Rule
from lightning_rl.distributed import World
from lightning_rl.envs.access import Access, JoinedAccess
from lightning_rl.envs.batch import Envs
from lightning_rl.envs.episodes import Episode
from lightning_rl.envs.making import EnvMaker
from lightning_rl.errors import UsageError
from lightning_rl.policy import Actors
from lightning_rl.seeding import derive_seed, isolated
from lightning_rl.spaces import Spaces

MOST_ENVS = 50


class Evaluator:
    """Plays a number of seeded episodes, in batches and shared among the ranks. It makes its envs once, and owns them.

    Args:
        maker: Makes the envs. With None there are none, and playing is refused.
        check_spaces: Refuses envs that the policy cannot act in.
        also_trains: Whether the env is the only one that there is, and is lent by the run.
        most_envs: How many envs play side by side.
        env_seed: The seed that the envs are made with.

    Attributes:
        control: Has `call`, `get_attr` and `set_attr` for the envs.
        spaces: The envs' spaces, once they have been made. A team may be of another size than in training.
        reward_wrappers: The wrappers that decide what a return counts, once `try_envs` has been called.
    """

    spaces: Spaces

    def __init__(
        self,
        maker: EnvMaker | None,
        episodes: int,
        check_spaces: Callable[[Spaces], None] | None = None,
        also_trains: bool = False,
        most_envs: int = MOST_ENVS,
        env_seed: int = 0,
    ) -> None:
        self.maker = maker
        self.episodes = episodes
        self.control = EnvControl(self._reach)
        self.reward_wrappers: tuple[str, ...] = ()
        self._check_spaces = check_spaces
        self._also_trains = also_trains
        self._most_envs = most_envs
        self._env_seed = env_seed
        self._world = World()
        self._envs: dict[int, Envs] = {}

    def join(self, world: World) -> None:
        """Take a place among the ranks."""
        self._world = world
        self.maker = self.maker and replace(self.maker, device=world.device)

    def keep_refused_wrappers(self) -> None:
        """Make envs as for a policy that was trained in them."""
        self.maker = self.maker and replace(self.maker, already_trained=True)

    def try_envs(self) -> list[str]:
        """Make one env, so that a fault shows before any training, and return the metrics that an evaluation gives."""
        self.envs(1)
        with closing(self._envs.pop(1)) as envs:
            self.reward_wrappers = envs.traits.reward_wrappers
            return metric_names(envs)

    def play(
        self,
        actors: Actors,
        seed: int,
        device: torch.device | str = "cpu",
        settings: Sequence[Mapping[str, float]] = ({},),
        explore: bool = False,
    ) -> list[list[Episode]]:
        """Return the episodes of all ranks, for each choice of the actors' settings. Each rank has its own `seed`."""
        share = int(shares(self.episodes, self._world.size)[self._world.rank])
        envs = self.envs(self._batch_size * len(settings))
        self.control.check_count(envs.attributes.count)
        actors = _fitted(actors, envs.spaces)
        first = self._world.rank * envs.num_envs
        all_at_once = len(settings) > 1 and envs.num_envs == share * len(settings)
        if all_at_once:
            by_env = {name: [each[name] for each in settings for _ in range(share)] for name in settings[0]}
            played = play(envs, actors, envs.num_envs, seed, device, explore, by_env, first_number=first)
            own = [played[start : start + share] for start in range(0, len(played), share)]
        else:
            own = [play(envs, actors, share, seed, device, explore, each, first_number=first) for each in settings]
        by_setting = zip(*self._world.gather(own), strict=True)
        results = [[episode for rank in ranks for episode in rank] for ranks in by_setting]
        if self._world.rank == 0:
            warn_of_missing_infos(envs, results[0])
        return results

    def play_alike(
        self,
        policy: Actors | Rule,
        seed: int,
        device: torch.device | str = "cpu",
        settings: Mapping[str, float] | None = None,
        explore: bool = False,
    ) -> list[Episode]:
        """Play on this rank alone, so that each episode starts as it does for any other policy with this `seed`.

        Separate envs are seeded at each episode. A batch that is one object takes a seed only when all its envs start,
        so it plays in rounds of one episode for each env.
        """
        envs = self.envs()
        player = policy if isinstance(policy, Rule) else _fitted(policy, envs.spaces)
        each_round = envs.num_envs if envs.traits.steps_as_a_batch else self.episodes
        played: list[Episode] = []
        for first in range(0, self.episodes, each_round):
            count = min(each_round, self.episodes - first)
            own_seed = derive_seed(seed, "round", first) if first else seed
            if isinstance(player, Rule):
                played += play_rule(envs, player, count, own_seed)
            else:
                played += play(envs, player, count, own_seed, device, explore, settings)
        warn_of_missing_infos(envs, played)
        return played

    def record(self, actors: Actors, seed: int, device: torch.device, number: int) -> dict[str, Any]:
        """Play one deterministic episode, and return its steps as a dict of arrays, or one for each agent.

        Args:
            number: The episode's number, by which the seats of a game are taken in turn.
        """
        envs = self.envs(1)
        (agents,) = record_agents(envs, _fitted(actors, envs.spaces), 1, seed, device=device, first_number=number)
        episodes = {name: as_arrays_by_role(episode) for name, episode in agents.items()}
        return episodes if envs.spaces.multi_agent else episodes[""]

    def envs(self, count: int | None = None) -> Envs:
        """Return a batch of envs; by default the one that `play` uses."""
        if self.maker is None:
            raise UsageError("There is no env to evaluate in. Give the DataModule an eval_env.")
        count = count or self._batch_size
        if count not in self._envs:
            with isolated():  # A resumed run makes them at another moment.
                self._envs[count] = self.maker.open(count, self._env_seed, attributes=self.control.values)
            if self._check_spaces is not None:
                self._check_spaces(self._envs[count].spaces)
            self.spaces = self._envs[count].spaces
        return self._envs[count]

    def close(self) -> None:
        """Release the envs. They are made again if they are needed."""
        while self._envs:
            self._envs.popitem()[1].close()

    @property
    def _batch_size(self) -> int:
        return min(math.ceil(self.episodes / self._world.size), self._most_envs)

    def _reach(self, needed: bool) -> Access | None:
        if self._also_trains and self.maker is not None:
            raise UsageError(
                f"There is only one {self.maker.name}, which also trains. Reach it through the DataModule."
            )
        if needed and not self._envs:
            self.envs()
        return JoinedAccess([envs.attributes for envs in self._envs.values()]) if self._envs else None


def _fitted(actors: Actors, spaces: Spaces) -> Actors:
    """Return the actors for a team that may be of another size."""
    trained_for = tuple(actor.group for actor in actors)
    return actors if trained_for == tuple(spaces.groups) else actors.for_team(spaces)
