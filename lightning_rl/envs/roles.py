"""Who plays which agent: teams, fixed agents and earlier versions of the policy, and each side's result."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.envs.episodes import Episode
from lightning_rl.errors import UsageError, check_count, check_number, suggestion
from lightning_rl.files import Location
from lightning_rl.run_layout import find_checkpoint, runs_in
from lightning_rl.spaces import Spaces

# A function from an observation to an action, its import path, a `Policy`, a checkpoint's path, or "random".
PlayerLike = str | os.PathLike[str] | Callable[..., Any]
RANDOM = "random"


def is_checkpoint(player: object) -> bool:
    """Whether a fixed agent is given as a file or a run's folder, and not as a function's import path."""
    if not isinstance(player, str) or player == RANDOM:
        return isinstance(player, os.PathLike)
    return player.endswith(".ckpt") or "/" in player or Path(player).is_file() or bool(runs_in(Location(player)))


def pinned(player: Any) -> PlayerLike:
    """Replace a run's folder by its checkpoint. The run that is about to start may become that folder's newest."""
    if is_checkpoint(player) and Location(player).children():
        return find_checkpoint(player)
    return player


@dataclass(frozen=True)
class Roles:
    """`AgentRoles`, matched with the agents of one env.

    Attributes:
        teams: Each team's agents. It is empty where there are no teams.
        fixed: The player of each agent that never learns.
        eval_fixed: The player that takes each agent's place in evaluation.
    """

    agents: tuple[str, ...]
    teams: dict[str, list[str]]
    fixed: dict[str, PlayerLike]
    eval_fixed: dict[str, PlayerLike]

    @property
    def learners(self) -> list[str]:
        """The agents that the policy is trained for."""
        return [agent for agent in self.agents if agent not in self.fixed]

    @property
    def sides(self) -> dict[str, list[str]]:
        """The teams. Where there are none, each agent is a side of its own."""
        return self.teams or {agent: [agent] for agent in self.agents}

    @property
    def learning_sides(self) -> list[list[str]]:
        """The learners of each side that has any."""
        each = ([agent for agent in side if agent not in self.fixed] for side in self.sides.values())
        return [side for side in each if side]

    @property
    def rotates(self) -> bool:
        """Whether evaluation has a player for every agent, so that the policy takes each side in turn."""
        return all(agent in self.eval_fixed for agent in self.learners)

    def team_of(self, agent: str) -> str:
        """Return an agent's team, or "" where there are no teams."""
        return next((team for team, agents in self.teams.items() if agent in agents), "")


@dataclass(frozen=True)
class AgentRoles:
    """The arguments of `RolloutDataModule` that say who plays, which it explains."""

    teams: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    fixed_agents: Mapping[str, PlayerLike] = field(default_factory=dict)
    eval_fixed_agents: Mapping[str, PlayerLike] = field(default_factory=dict)
    opponent_pool: int = 0
    opponent_share: float = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "opponent_pool", check_count("opponent_pool", self.opponent_pool, low=0))
        check_number("opponent_share", self.opponent_share, 0, 1)
        if not _is_named(self.teams) or not all(isinstance(x, str | list | tuple) for x in self.teams.values()):
            raise UsageError(f"teams must give each team's agents, as {{'red': ['red_*']}}, not {self.teams!r}.")
        for name in ("fixed_agents", "eval_fixed_agents"):
            given = getattr(self, name)
            if not _is_named(given) or not all(callable(x) or isinstance(x, str | os.PathLike) for x in given.values()):
                raise UsageError(
                    f"{name} must give a function, a checkpoint or 'random' for each agent or team, as "
                    f"{{'prey': 'random'}}, not {given!r}."
                )
            object.__setattr__(self, name, {key: pinned(player) for key, player in given.items()})

    @property
    def has_other_players(self) -> bool:
        """Whether anything but the present policy ever plays."""
        return bool(self.fixed_agents or self.eval_fixed_agents or self.opponent_pool)

    def roles(self, agents: Sequence[str], source: str) -> Roles:
        """Match the names and patterns with an env's agents."""
        teams = self._teams(agents, source)

        def players(argument: str) -> dict[str, PlayerLike]:
            """Where entries overlap, the one that names fewer agents wins, in whatever order they are given."""
            given = getattr(self, argument)
            named = {x: teams.get(x) or _matching(x, agents, argument, source, list(teams)) for x in given}
            return {agent: given[x] for x in sorted(given, key=lambda x: -len(named[x])) for agent in named[x]}

        roles = Roles(tuple(agents), teams, players("fixed_agents"), players("eval_fixed_agents"))
        if not roles.learners:
            raise UsageError(f"fixed_agents leaves no agent of {source} to learn. Leave at least one out of it.")
        if self.opponent_pool and len(roles.learning_sides) < 2:
            raise UsageError(
                f"opponent_pool needs two sides that learn, and {source} has one. Leave it out, or fix fewer agents."
            )
        return roles

    def _teams(self, agents: Sequence[str], source: str) -> dict[str, list[str]]:
        teams: dict[str, list[str]] = {}
        for team, names in self.teams.items():
            patterns = [names] if isinstance(names, str) else names
            members = {agent for name in patterns for agent in _matching(str(name), agents, "teams", source)}
            teams[team] = [agent for agent in agents if agent in members]
            if not members or (team in agents and teams[team] != [team]):
                fault = "has the name of an agent. Rename it" if members else "has no agents. Name some"
                raise UsageError(f"The team {team!r} {fault}.")
        for agent in agents if teams else ():
            if len(own := [team for team, members in teams.items() if agent in members]) != 1:
                raise UsageError(
                    f"Agent {agent!r} of {source} is in {' and '.join(map(repr, own)) or 'no team'}. With teams, put "
                    "every agent in exactly one."
                )
        return teams


def _is_named(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(name, str) and name for name in given)


def _matching(pattern: str, agents: Sequence[str], argument: str, source: str, teams: Sequence[str] = ()) -> list[str]:
    found = [pattern] if pattern in agents else [agent for agent in agents if fnmatchcase(agent, pattern)]
    if not found:
        listed = ", ".join([*agents[:8], "..."] if len(agents) > 8 else agents)
        raise UsageError(
            f"{argument} names {pattern!r}, which matches no agent of {source}."
            f"{suggestion(pattern, [*agents, *teams])} Its agents are {listed}."
        )
    return found


# Who played an agent in an episode. A substitute plays a side that the policy plays in other episodes.
POLICY, FIXED, SUBSTITUTE = range(3)
# Returns that differ by less are equal. The mean of three times 0.1 is not quite 0.1.
ROUNDING = 1e-9


class Scoreboard:
    """Turns all agents' returns into those of the policy's agents, and metrics for the others and for each side.

    A side's return is the mean over its agents. It wins if that is higher than every other side's, and loses if it is
    lower than any. A side that a substitute plays is not counted, so that its metrics are the policy's own.

    Args:
        competitive: Whether wins are counted.
    """

    def __init__(self, roles: Roles, spaces: Spaces, competitive: bool) -> None:
        self.roles = roles
        self.competitive = competitive and len(roles.sides) > 1
        place = {agent: number for number, agent in enumerate(roles.agents)}
        self._learners = [place[agent] for agent in spaces.agents]
        self._sides = {name: [place[agent] for agent in agents] for name, agents in roles.sides.items()}

    @property
    def names(self) -> list[str]:
        """All metrics that it may give."""
        roles = self.roles
        kinds = ("win_rate", "loss_rate") if self.competitive else ()
        returns = dict.fromkeys([*roles.fixed, *roles.eval_fixed, *(x for x in roles.teams if x not in roles.agents)])
        return [
            *(f"return/{name}" for name in returns),
            *kinds,
            *(f"{x}/{side}" for x in kinds for side in self._sides),
        ]

    @property
    def best_metric(self) -> str:
        """The first team's return if the policy plays several in an evaluation episode, and else the policy's own."""
        roles = self.roles
        others = roles.fixed | roles.eval_fixed
        played = [team for team, agents in roles.teams.items() if any(agent not in others for agent in agents)]
        return f"return/{played[0]}" if len(played) > 1 else "return"

    def score(self, episode: Episode, players: list[int] | None) -> Episode:
        """Take an episode with the returns of all `roles.agents`, and who played each.

        Without `players` the policy played them all, and the returns are in the order of `Spaces.agents`.
        """
        returns = episode.returns.tolist()
        if players is None:
            returns, players = [returns[at] for at in np.argsort(self._learners)], [POLICY] * len(returns)
        metrics = {
            f"return/{agent}": own
            for agent, own, player in zip(self.roles.agents, returns, players, strict=True)
            if player == FIXED and not np.isnan(own)
        }
        present = {
            name: [returns[at] for at in side if not np.isnan(returns[at])] for name, side in self._sides.items()
        }
        means = {name: sum(own) / len(own) for name, own in present.items() if own}
        ours = [name for name in means if any(players[at] == POLICY for at in self._sides[name])]
        for name, mean in means.items():
            if any(players[at] == SUBSTITUTE for at in self._sides[name]):
                continue
            if name not in self.roles.agents:
                metrics[f"return/{name}"] = mean
            if self.competitive and len(means) > 1:
                best_other = max(other for side, other in means.items() if side != name)
                lead = 0 if math.isclose(mean, best_other, rel_tol=ROUNDING, abs_tol=ROUNDING) else mean - best_other
                result = {"win_rate": float(lead > 0), "loss_rate": float(lead < 0)}
                metrics |= {f"{kind}/{name}": value for kind, value in result.items()}
                metrics |= result if ours == [name] else {}
        own = np.array([returns[at] if players[at] == POLICY else np.nan for at in self._learners])
        return replace(episode, returns=own, info=episode.info | metrics)
