"""Many-agent envs in which some agents are played inside the env: fixed agents, opponents, and other seats."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_rl.envs.access import Access
from lightning_rl.envs.attributes import from_saved, to_saved
from lightning_rl.envs.backends.base import Backend, BackendSettings, Farewell, SelfPlay
from lightning_rl.envs.backends.pettingzoo import PettingZooBackend, Result, add_rewards
from lightning_rl.envs.episodes import Snapshot, Start
from lightning_rl.envs.opponents.network_player import Turn, network_players
from lightning_rl.envs.opponents.players import Player, open_players
from lightning_rl.envs.reward_wrappers import Statistics
from lightning_rl.envs.roles import FIXED, POLICY, RANDOM, SUBSTITUTE, PlayerLike
from lightning_rl.envs.wrappers import as_float, own_copy
from lightning_rl.errors import RunError
from lightning_rl.seeding import derive_seed
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, as_arrays, as_tensors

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
    farewells: dict[Hashable, list[Farewell]] = field(default_factory=dict)

    def own(self, agents: Sequence[Hashable]) -> list[Hashable]:
        """Return those of `agents` that learn from this episode."""
        return [agent for agent in agents if str(agent) not in self.cast]

    def add(self, result: Result) -> None:
        """Take in a step."""
        if result.live != self.latest.live:
            self._follow_agents(result)
        latest = self.latest
        latest.observations.update(result.observations)
        latest.terminations.update(result.terminations)
        latest.truncations.update(result.truncations)
        latest.infos.update(result.infos)
        add_rewards(latest.rewards, result.rewards)
        add_rewards(latest.raw, result.raw)
        for agent, reward in (result.raw or result.rewards).items():
            if agent in self.returns:
                self.returns[agent] += as_float(reward)

    def _follow_agents(self, result: Result) -> None:
        for agent in set(self.latest.live).difference(result.live):
            cut = result.truncations.get(agent) and not result.terminations.get(agent)
            self.left.setdefault(agent, "truncated" if cut else "terminated")
            self.memories.pop(str(agent), None)
        for agent in result.live:
            self.returns.setdefault(agent, 0.0)
        self.latest = self.latest._replace(live=result.live)


class MatchBackend(Backend):
    """Wraps a backend, so that a step runs from the learners' move to their next one. To them, all others are absent.

    In a turn-based env one agent learns from each episode, and the agents take that seat in turn. So whatever it is
    paid until its next move is the reward of its last one.
    """

    def __init__(self, settings: BackendSettings, inner: PettingZooBackend) -> None:
        roles = inner.roles
        self.inner = inner
        self.buffers = inner.buffers
        self._roles = roles
        self._sides = roles.learning_sides
        self._learners = roles.learners
        self._turn_based = inner.traits.spaces.turn_based
        self._opponent_share = settings.roles.opponent_share
        takes_other_seats = self._turn_based and len(self._learners) > 1
        self.traits = replace(inner.traits, plays_itself=settings.roles.opponent_pool > 0 or takes_other_seats)

        self._agents = {str(agent): agent for agent in inner.envs[0].possible_agents}
        spaces = {name: inner.envs[0].action_space(agent) for name, agent in self._agents.items()}
        unknown: dict[str, PlayerLike] = dict.fromkeys(roles.learners, RANDOM)  # Until `play_as` names the policy.
        given = {"fixed": roles.fixed, "eval": roles.eval_fixed, "latest": unknown}
        self._players: dict[str | int, Mapping[str, Player]] = {
            kind: open_players(own, lambda name: inner.describe(self._agents[name]), spaces, self.traits)
            for kind, own in given.items()
        }
        self._policy: SelfPlay | None = None
        self._training = True
        self._games: dict[int, Game] = {}
        self._saved: list[tuple[Cast, deque[object]]] = []

    def play_as(self, policy: SelfPlay) -> None:
        self._players = {kind: self._players[kind] for kind in ("fixed", "eval")}  # The rest are made when needed.
        self._policy = policy
        self._training = policy.training

    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        for index, start in zip(indices.tolist(), starts, strict=True):
            cast = self._saved[index][0] if self._saved else self._draw_cast(start)
            observations, infos, live = self.inner.reset_one(index, start.seed)
            first = Result(dict(observations), {}, {}, dict(infos), {}, live, {})
            self._games[index] = Game(cast, first, dict.fromkeys(live, 0.0))
        self._advance(indices.tolist(), {})
        for index in indices.tolist():
            seen = self._seen_by_learners(index)
            self.inner.write(index, seen.observations, seen.infos, seen.live)

    def step(self, actions: list[np.ndarray], active: np.ndarray) -> None:
        self.inner.clear_results()
        for game in self._games.values():
            game.farewells.clear()
        self._advance(active.tolist(), {index: self.inner.chosen(index, actions) for index in active.tolist()})
        for index in active.tolist():
            left = self._games[index].left
            endings = {agent: left[agent] for agent in self.inner.live[index] if agent in left}
            self.inner.conclude(index, self._seen_by_learners(index), endings)

    def _draw_cast(self, start: Start) -> Cast:
        cast: Cast = dict.fromkeys(self._roles.fixed, "fixed")
        number = start.number
        if not self._training:
            cast |= dict.fromkeys(self._roles.eval_fixed, "eval")
            if self._roles.rotates:
                number, side = divmod(number, len(self._sides))
                cast = {agent: kind for agent, kind in cast.items() if agent not in self._sides[side]}
        elif self._policy is not None and self._policy.versions:
            rng = np.random.default_rng(derive_seed(start.seed, "cast"))
            if rng.random() < self._opponent_share:
                own = self._sides[rng.integers(len(self._sides))]
                version = int(rng.integers(len(self._policy.versions)))
                cast |= {agent: version for agent in self._learners if agent not in own}
        if self._turn_based:
            seats = [agent for agent in self._learners if agent not in cast]
            cast |= {agent: "latest" for agent in seats if agent != seats[number % len(seats)]}
        return cast

    def _player(self, kind: str | int, agent: str) -> Player:
        if kind not in self._players:
            policy = self._policy
            assert policy is not None
            if policy.player is not None:
                return policy.player
            actors = policy.versions[kind] if isinstance(kind, int) else policy.actors
            by_agent = {name: actor for actor in actors for name in actor.group.agents}
            self._players[kind] = network_players(by_agent, policy.explore, self.traits, policy.shortcut)
        return self._players[kind][agent]

    def _note_farewells(self, index: int) -> None:
        """Keep what the learners that have just left saw last, which the others' further moves would overwrite."""
        game = self._games[index]
        for agent in self.inner.live[index] if game.left else ():
            if agent in game.left and agent not in game.farewells:
                observation = game.latest.observations[agent]
                info = game.latest.infos.get(agent)
                game.farewells[agent] = self.inner.farewell(index, agent, observation, info)

    def farewells(self) -> Iterator[Farewell]:
        for game in self._games.values():
            for entries in game.farewells.values():
                yield from entries

    def _seen_by_learners(self, index: int) -> Result:
        game = self._games[index]
        latest = game.latest
        game.latest = latest._replace(rewards={}, terminations={}, truncations={}, raw={})
        game.left = {}
        return latest._replace(
            infos={key: info for key, info in latest.infos.items() if str(key) not in game.cast},
            rewards={agent: latest.rewards[agent] for agent in self.inner.live[index] if agent in latest.rewards},
            live=game.own(latest.live),
        )

    def _movers(self, index: int) -> list[Hashable]:
        return self.inner.envs[index].movers if self._turn_based else self._games[index].latest.live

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
                game.add(self.inner.play(index, actions, game.latest.live, list(own)))
                self._note_farewells(index)
        if any(self._games[index].own(self._games[index].latest.live) for index in indices):
            raise RunError(
                f"A learning agent of {self.traits.name} has had no turn for {LONGEST_WAIT} moves. Mend the env."
            )

    def _others_are_due(self, index: int) -> bool:
        movers = self._movers(index)
        if not movers or self._games[index].own(movers):
            return False
        cut_at = self.traits.cut_at
        return self._turn_based or cut_at is None or self.inner.frames_played()[index] < cut_at

    def _others_actions(self, indices: list[int]) -> dict[int, dict[Hashable, Any]]:
        due = [(index, x) for index in indices for x in self._movers(index) if str(x) in self._games[index].cast]
        picked = {(index, x): self._saved[index][1].popleft() for index, x in due} if self._saved else self._ask(due)
        actions: dict[int, dict[Hashable, Any]] = {index: {} for index in indices}
        for index, agent in due:
            actions[index][agent] = picked[index, agent]
            if self._training and self.traits.replayable:
                self._games[index].script.append(own_copy(picked[index, agent]))
        return actions

    def _ask(self, due: list[tuple[int, Hashable]]) -> dict[tuple[int, Hashable], Any]:
        """Ask each player once, for all its turns."""
        turns: dict[Player, dict[tuple[int, Hashable], Turn]] = {}
        for index, agent in due:
            game = self._games[index]
            name = str(agent)
            seen = (game.latest.observations[agent], game.latest.infos.get(agent))
            turn = Turn(name, *seen, game.memories.setdefault(name, {}))
            turns.setdefault(self._player(game.cast[name], name), {})[index, agent] = turn
        return {
            place: action
            for player, own in turns.items()
            for place, action in zip(own, player.act(list(own.values())), strict=True)
        }

    def with_other_players(self, snapshot: Snapshot) -> Snapshot:
        games = [self._games[index] for index in snapshot.envs.tolist()]
        players = [[self._role(game.cast.get(name, "latest"), name) for name in self._agents] for game in games]
        returns = np.array([[game.returns.get(agent, np.nan) for agent in self._agents.values()] for game in games])
        ours = np.reshape(players, returns.shape) == POLICY
        returns[ours & ~(ours & ~np.isnan(returns)).any(-1, keepdims=True)] = 0.0  # None of ours ever took part.
        return snapshot._replace(returns=returns, players=players)

    def _role(self, kind: str | int, agent: str) -> int:
        if kind == "latest":
            return POLICY
        rotating = kind == "eval" and agent in self._learners and self._roles.rotates
        return SUBSTITUTE if isinstance(kind, int) or rotating else FIXED

    def own_state(self) -> State:
        games = [self._games[index] for index in range(self.traits.num_envs)]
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

    # The other players change none of the rest.

    def elapsed(self, lengths: np.ndarray) -> np.ndarray:
        return self.inner.elapsed(lengths)

    def info(self, index: int, key: str) -> object:
        return self.inner.info(index, key)

    def raw(self, index: int, agent: str) -> tuple[object, object]:
        return self.inner.raw(index, agent)

    def info_totals(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.info_totals(key)

    def access(self) -> Access:
        return self.inner.access()

    def reward_statistics(self) -> list[Statistics]:
        return self.inner.reward_statistics()

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        self.inner.load_reward_statistics(statistics)

    def close(self) -> None:
        self.inner.close()
