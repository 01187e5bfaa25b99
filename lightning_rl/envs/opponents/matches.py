"""Many-agent envs in which some agents are played inside the env: fixed agents, opponents, and other seats."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.envs.access import from_saved, to_saved
from lightning_rl.envs.backends.pettingzoo import PettingZooEnvs, Result, summed
from lightning_rl.envs.episodes import Snapshot
from lightning_rl.envs.gym_spaces import DroppedParts
from lightning_rl.envs.opponents.players import NetworkPlayer, Player, Turn, open_players
from lightning_rl.envs.opponents.roles import FIXED, POLICY, RANDOM, SUBSTITUTE, PlayerLike
from lightning_rl.envs.wrappers import as_float, own_copy
from lightning_rl.errors import RunError
from lightning_rl.policy.actors import Actors
from lightning_rl.seeding import derive_seed
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, as_arrays, as_tensors

if TYPE_CHECKING:
    from lightning_rl.envs.making import EnvMaker

# The most steps that the others take in a row.
LONGEST_WAIT = 10_000
# Who plays each agent that is not learning: "fixed", "eval", "latest", or the number of an earlier version.
Cast = dict[str, str | int]


@dataclass
class Game:
    """One env's episode in progress.

    Attributes:
        latest: The newest observation, flags and `info` of each agent, and the rewards since the learners last acted.
        script: What the agents in `cast` have done, in order.
        left: The agents that have left since the learners last acted, and the flag that each left with.
        farewells: For the learners among those, their entries of the frame and the state as they left.
    """

    cast: Cast
    latest: Result
    returns: dict[Hashable, float]
    memories: dict[str, Arrays] = field(default_factory=dict)
    script: list[object] = field(default_factory=list)
    left: dict[Hashable, str] = field(default_factory=dict)
    farewells: dict[Hashable, Arrays] = field(default_factory=dict)

    def own(self, agents: Sequence[Hashable]) -> list[Hashable]:
        """Return those of `agents` that learn from this episode."""
        return [agent for agent in agents if str(agent) not in self.cast]

    def add(self, result: Result) -> None:
        """Take in a step."""
        for agent in self.latest.live if result.live != self.latest.live else ():
            if agent not in result.live:
                cut = result.truncations.get(agent) and not result.terminations.get(agent)
                self.left.setdefault(agent, "truncated" if cut else "terminated")
                self.memories.pop(str(agent), None)
        for known, new in zip(self.latest[:4], result[:4], strict=True):
            known.update(new)
        rewards, raw = summed(self.latest.rewards, result.rewards), summed(self.latest.raw, result.raw)
        self.latest = self.latest._replace(rewards=rewards, live=result.live, raw=raw)
        for agent in result.live:
            self.returns.setdefault(agent, 0.0)
        for agent, reward in (result.raw or result.rewards).items():
            if agent in self.returns:
                self.returns[agent] += as_float(reward)


class MatchEnvs(PettingZooEnvs):
    """A step runs from the learners' move to their next one. To the learners, all other agents are absent.

    In a turn-based env one agent learns from each episode, and the agents take that seat in turn. So whatever it is
    paid until its next move is the reward of its last one.

    Attributes:
        versions: The earlier versions of the policy that opponents are drawn from.
    """

    def __init__(self, maker: "EnvMaker", envs: list[Any], dropped: DroppedParts) -> None:
        super().__init__(maker, envs, dropped)
        roles, self._share = self.roles, maker.roles.opponent_share
        self._sides, self._learners = roles.learning_sides, roles.learners
        self._agents = {str(agent): agent for agent in envs[0].possible_agents}
        action_spaces = {name: envs[0].action_space(agent) for name, agent in self._agents.items()}
        unknown: dict[str, PlayerLike] = dict.fromkeys(roles.learners, RANDOM)  # Until `play_as` names the policy.
        given = {"fixed": roles.fixed, "eval": roles.eval_fixed, "latest": unknown}
        self._players: dict[str | int, Mapping[str, Player]] = {
            kind: open_players(own, lambda name: self._describe(self._agents[name]), action_spaces, maker.action_repeat)
            for kind, own in given.items()
        }
        self.versions: Sequence[Actors] = ()
        self._training, self._games = True, dict[int, Game]()
        self._saved: list[tuple[Cast, deque[object]]] = []

    @property
    def plays_itself(self) -> bool:  # type: ignore[override]
        return self._recipe.roles.opponent_pool > 0 or (self.spaces.turn_based and len(self._learners) > 1)

    def play_as(self, actors: Actors, explore: bool, training: bool = False) -> None:
        self._players["latest"] = dict.fromkeys(self._learners, NetworkPlayer.of(actors, explore))
        self._training = training

    def _player(self, kind: str | int, agent: str) -> Player:
        if isinstance(kind, int) and kind not in self._players:
            self._players[kind] = dict.fromkeys(self._learners, NetworkPlayer.of(self.versions[kind], True))
        return self._players[kind][agent]

    def _draw_cast(self, index: int, seed: int) -> Cast:
        cast: Cast = dict.fromkeys(self.roles.fixed, "fixed")
        number, sides = self.first_number + index + int(self.episode_counts[index]), self._sides
        if not self._training:
            cast |= dict.fromkeys(self.roles.eval_fixed, "eval")
            if self.roles.rotates:
                number, side = divmod(number, len(sides))
                cast = {agent: kind for agent, kind in cast.items() if agent not in sides[side]}
        elif self.versions and (rng := np.random.default_rng(derive_seed(seed, "cast"))).random() < self._share:
            own, version = sides[rng.integers(len(sides))], int(rng.integers(len(self.versions)))
            cast |= {agent: version for agent in self._learners if agent not in own}
        if self.spaces.turn_based:
            seats = [agent for agent in self._learners if agent not in cast]
            cast |= {agent: "latest" for agent in seats if agent != seats[number % len(seats)]}
        return cast

    def _reset(self, indices: np.ndarray, seeds: list[int]) -> None:
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            cast = self._saved[index][0] if self._saved else self._draw_cast(index, seed)
            observations, infos, live = self._reset_one(index, seed)
            first = Result(dict(observations), {}, {}, dict(infos), {}, live, {})
            self._games[index] = Game(cast, first, dict.fromkeys(live, 0.0))
        self._advance(indices.tolist(), {})
        for index in indices.tolist():
            seen = self._seen_by_learners(index)
            self._write(index, seen.observations, seen.infos, seen.live)

    def _step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        self._clear_results()
        for game in self._games.values():
            game.farewells.clear()
        self._advance(active.tolist(), {index: self._chosen(index, actions) for index in active.tolist()})
        for index in active.tolist():
            left = self._games[index].left
            endings = {agent: left[agent] for agent in self._live[index] if agent in left}
            self._conclude(index, self._seen_by_learners(index))
            for agent, ending in endings.items():  # It may have come back, and left again, while the others played on.
                number, slot = self._places[agent]
                for flag in ("terminated", "truncated"):
                    self._rows[number][flag][index, slot] = flag == ending

    def _note_farewells(self, index: int) -> None:
        """Keep what the learners that have just left saw last, which the others' further moves would overwrite."""
        game = self._games[index]
        for agent in self._live[index]:
            if agent not in game.left or agent in game.farewells:
                continue
            number, slot = self._places[agent]
            group = self.spaces.groups[number]
            self._write_agent(index, agent, game.latest.observations[agent], game.latest.infos.get(agent))
            self._write_state(index)
            own = [key for key in self.frame if key[0] == group.name and key != group.key("mask")]
            state = [part.key("state") for part in self.spaces.state]
            game.farewells[agent] = {key: self.frame[key][index, slot].copy() for key in own}
            game.farewells[agent] |= {key: self.frame[key][index].copy() for key in state}

    def _push_frames(self) -> None:
        """Let a step end for each learner where it left, and not in a later life."""
        super()._push_frames()
        for index, game in self._games.items():
            for agent, entries in game.farewells.items():
                slot = self._places[agent][1]
                for key, values in entries.items():
                    place = (index,) if key[0] == "state" else (index, slot)
                    newest = (*place, -1) if key in self._stacks else place
                    self.outcome[key][newest] = values

    def _seen_by_learners(self, index: int) -> Result:
        game = self._games[index]
        latest, game.latest = game.latest, game.latest._replace(rewards={}, terminations={}, truncations={}, raw={})
        game.left = {}
        return latest._replace(
            infos={key: info for key, info in latest.infos.items() if str(key) not in game.cast},
            rewards={agent: latest.rewards[agent] for agent in self._live[index] if agent in latest.rewards},
            live=game.own(latest.live),
        )

    def _movers(self, index: int) -> list[Hashable]:
        return self.envs[index].movers if self.spaces.turn_based else self._games[index].latest.live

    def _advance(self, indices: list[int], chosen: dict[int, dict[Hashable, Any]]) -> None:
        """Apply the learners' actions, and play on until a learner is to move or the episode is over."""
        for _ in range(LONGEST_WAIT):
            indices = [index for index in indices if chosen.get(index) or self._others_are_due(index)]
            if not indices:
                return
            for index, others in self._others_actions(indices).items():
                own = chosen.pop(index, {})
                actions = {agent: own[agent] if agent in own else others[agent] for agent in self._movers(index)}
                game = self._games[index]
                game.add(self._play(index, actions, game.latest.live, list(own)))
                self._note_farewells(index)
        if any(self._games[index].own(self._games[index].latest.live) for index in indices):
            raise RunError(f"A learning agent of {self.name} has had no turn for {LONGEST_WAIT} moves. Mend the env.")

    def _others_are_due(self, index: int) -> bool:
        game, movers = self._games[index], self._movers(index)
        cut = self.cut_at is not None and not self.spaces.turn_based and self._elapsed()[index] >= self.cut_at
        return bool(movers) and not game.own(movers) and not cut

    def _others_actions(self, indices: list[int]) -> dict[int, dict[Hashable, Any]]:
        due = [(index, x) for index in indices for x in self._movers(index) if str(x) in self._games[index].cast]
        picked = {(index, x): self._saved[index][1].popleft() for index, x in due} if self._saved else self._ask(due)
        actions: dict[int, dict[Hashable, Any]] = {index: {} for index in indices}
        for index, agent in due:
            actions[index][agent] = picked[index, agent]
            if self._training and self.replayable:
                self._games[index].script.append(own_copy(picked[index, agent]))
        return actions

    def _ask(self, due: list[tuple[int, Hashable]]) -> dict[tuple[int, Hashable], Any]:
        """Ask each player once, for all its turns."""
        turns: dict[Player, dict[tuple[int, Hashable], Turn]] = {}
        for index, agent in due:
            game, name = self._games[index], str(agent)
            seen = (game.latest.observations[agent], game.latest.infos.get(agent))
            turn = Turn(name, *seen, game.memories.setdefault(name, {}))
            turns.setdefault(self._player(game.cast[name], name), {})[index, agent] = turn
        return {
            place: action
            for player, own in turns.items()
            for place, action in zip(own, player.act(list(own.values())), strict=True)
        }

    def _snapshot(self, indices: np.ndarray) -> Snapshot:
        games = [self._games[index] for index in indices.tolist()]
        players = [[self._role(game.cast.get(name, "latest"), name) for name in self._agents] for game in games]
        returns = np.array([[game.returns.get(agent, np.nan) for agent in self._agents.values()] for game in games])
        ours = np.reshape(players, returns.shape) == POLICY
        returns[ours & ~(ours & ~np.isnan(returns)).any(-1, keepdims=True)] = 0.0  # None of ours ever took part.
        return replace(super()._snapshot(indices), returns=returns, players=players)

    def _role(self, kind: str | int, agent: str) -> int:
        if kind == "latest":
            return POLICY
        rotating = kind == "eval" and agent in self._learners and self.roles.rotates
        return SUBSTITUTE if isinstance(kind, int) or rotating else FIXED

    def own_state(self) -> State:
        games = [self._games[index] for index in range(self.num_envs)]
        return {
            "casts": [dict(game.cast) for game in games],
            "scripts": [to_saved(game.script) for game in games],
            "memories": [{agent: as_tensors(own) for agent, own in game.memories.items()} for game in games],
        }

    @contextmanager
    def replaying(self, state: State) -> Iterator[None]:
        """Let the others repeat their moves, which weights that have changed since would not choose again."""
        scripts = (deque(from_saved(script)) for script in state["scripts"])
        self._saved = list(zip(state["casts"], scripts, strict=True))
        try:
            yield
        finally:
            self._saved = []
        for index, memories in enumerate(state["memories"]):
            self._games[index].memories = {agent: as_arrays(own) for agent, own in memories.items()}
