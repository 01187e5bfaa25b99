"""The results of episodes, which stay on the envs' device until someone asks for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from lightning_rl.envs.arrays import Array
from lightning_rl.envs.infos import as_number
from lightning_rl.tensors import move

if TYPE_CHECKING:
    from lightning_rl.envs.scoreboard import Scoreboard


@dataclass(frozen=True)
class Episode:
    """The raw result of a finished episode.

    Attributes:
        returns: Each agent's summed reward, in the order of `Spaces.agents`; NaN for one that never took part.
        info: Its other metrics by name, such as those from `info`.
    """

    env: int
    returns: np.ndarray
    length: int
    info: dict[str, float]


@dataclass(frozen=True)
class Snapshot:
    """Some envs' episodes at one moment.

    Attributes:
        returns: `[envs, agents]`.
        infos: For each env, the chosen `info` keys' values as it gave them.
        players: For each env, who played each agent, as a `Scoreboard` takes it.
    """

    envs: np.ndarray
    lengths: np.ndarray
    returns: Array
    infos: list[dict[str, object]]
    players: list[list[int]] | None = None


def read_episodes(snapshots: Sequence[Snapshot], scoreboard: "Scoreboard | None" = None) -> list[Episode]:
    """Return the snapshots' episodes. All their tensors come to the host in one copy."""
    values = [x for each in snapshots for x in (each.returns, *(x for info in each.infos for x in info.values()))]
    fetched = move({id(x): x for x in values if isinstance(x, Tensor)}, "cpu")

    def on_host(value: object) -> Array:
        return fetched[id(value)].double().tolist() if id(value) in fetched else value

    episodes = []
    for each in snapshots:
        for row, (returns, info) in enumerate(zip(on_host(each.returns), each.infos, strict=True)):
            numbers = {key: number for key, x in info.items() if math.isfinite(number := as_number(on_host(x)))}
            episode = Episode(int(each.envs[row]), np.asarray(returns), int(each.lengths[row]), numbers)
            players = each.players[row] if each.players else None
            episodes.append(scoreboard.score(episode, players) if scoreboard else episode)
    return episodes
