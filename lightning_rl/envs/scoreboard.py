"""An episode's result for each side: its return, and whether it won."""

import math
from dataclasses import replace

import numpy as np

from lightning_rl.envs.episodes import Episode
from lightning_rl.envs.lineup import Roles
from lightning_rl.spaces import Spaces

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
        self.roles, self.competitive = roles, competitive and len(roles.sides) > 1
        place = {agent: number for number, agent in enumerate(roles.agents)}
        self._learners = [place[agent] for agent in spaces.agents]
        self._sides = {name: [place[agent] for agent in agents] for name, agents in roles.sides.items()}

    @property
    def names(self) -> list[str]:
        """All metrics that it may give."""
        roles, kinds = self.roles, ("win_rate", "loss_rate") if self.competitive else ()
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
