"""What `Envs` asks of each kind of env: some facts, arrays that hold a step, and the `Backend` that fills them."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike

from lightning_rl.envs.access import Access
from lightning_rl.envs.arrays import Array, NumpyArrays, TensorArrays
from lightning_rl.envs.episodes import Snapshot, Start, as_number, held_step_keys
from lightning_rl.envs.gym_spaces import DroppedParts
from lightning_rl.envs.reward_wrappers import Statistics
from lightning_rl.envs.roles import AgentRoles, Scoreboard
from lightning_rl.envs.sizes import check_batch
from lightning_rl.policy.actors import Acting, Actors
from lightning_rl.spaces import Group, Spaces
from lightning_rl.state import State
from lightning_rl.tensors import Arrays, Key

# Keys that stand beside the groups in a rollout or a batch.
RESERVED = {"next", "state", "is_init", "done", "mask", "window", "weight", "index", "steps_ahead", "bc_radius"}
# Given an `Acting` and the arrays that it sees, it returns a quicker way to take a step, which gives None if it cannot.
Shortcut = Callable[[Acting, Arrays], Callable[[], Arrays | None]]


@dataclass(frozen=True)
class EnvTraits:
    """The facts about a batch of envs.

    Attributes:
        step_limit: The number of steps after which an episode is cut, where known.
        cut_at: A step limit that `Envs` must apply, for envs that cannot.
        device: For envs that live in tensors, where those are.
        replayable: Whether an episode follows from its seed and its actions, so that it can be played again.
        user_owned: Whether the env is the user's only one, which is never closed.
        keeps_its_size: Whether the env came as a batch whose size cannot be chosen.
        steps_as_a_batch: Whether one call steps all envs, wanted or not. Dict and Tuple actions are then flat rows.
        resets_take_a_step: Whether the step after an episode's end only resets the env. That step is masked.
        plays_itself: Whether the policy's own weights act inside the env, and so must be in its process.
        shapes_rewards: Whether wrappers shape rewards, so that returns are summed from those beneath them.
        normalizes_rewards: Whether a wrapper scales rewards by running statistics. These differ from env to env, so
            the agents are then shown the raw reward as the previous one.
        reward_wrappers: The names of the task's own Gymnasium reward wrappers, or of TorchRL's shaping transforms.
        info_keys: What episodes report of `info`, as `RolloutDataModule` takes it. They report "is_success" unasked.
        scoreboard: What counts each side's results, if there are sides or other players.
        faults: Why a new run must not train in these envs, each with its fix.
    """

    name: str
    spaces: Spaces
    num_envs: int
    step_limit: int | None = None
    cut_at: int | None = None
    device: torch.device | None = None
    replayable: bool = True
    user_owned: bool = False
    keeps_its_size: bool = False
    steps_as_a_batch: bool = False
    resets_take_a_step: bool = False
    plays_itself: bool = False
    shapes_rewards: bool = False
    normalizes_rewards: bool = False
    reward_wrappers: tuple[str, ...] = ()
    info_keys: Sequence[str] = ()
    scoreboard: Scoreboard | None = None
    faults: tuple[str, ...] = ()

    @property
    def gaps(self) -> bool:
        """Whether an agent can be absent at a step. Then "mask" says who is there."""
        return self.resets_take_a_step or self.spaces.multi_agent


@dataclass(frozen=True)
class BackendSettings:
    """What every backend is told. `EnvMaker` and `EnvTraits` explain the fields.

    Attributes:
        wrappers: The user's wrappers, as `Spaces` keeps them.
    """

    name: str
    frame_stack: int
    action_repeat: int
    max_episode_steps: int | None
    info_keys: Sequence[str]
    dropped: DroppedParts
    roles: AgentRoles
    wrappers: Any
    user_owned: bool
    keeps_its_size: bool = False

    def traits(self, spaces: Spaces, num_envs: int, replayable: bool = True, **found: Any) -> EnvTraits:
        """Join these settings with the traits that a backend has `found` in its envs."""
        groups = tuple(replace(group, frame_stack=self.frame_stack) for group in spaces.groups)
        return EnvTraits(
            self.name,
            replace(spaces, groups=groups, action_repeat=self.action_repeat, wrappers=self.wrappers),
            num_envs,
            replayable=replayable and not self.user_owned,
            user_owned=self.user_owned,
            keeps_its_size=self.keeps_its_size or self.user_owned,
            info_keys=self.info_keys,
            **found,
        )


class Buffers:
    """The arrays in which a backend hands over a step. Each is `[envs, (agents), ...]`, and is overwritten in place.

    Attributes:
        frame: The newest observations, action masks and state, and under "mask" who acts next.
        results: Each group's "reward", "terminated" and "truncated". `Envs` adds its own endings to the two flags.
        raw_rewards: Where wrappers shape rewards, each group's reward without that, by the group's name.
    """

    def __init__(self, traits: EnvTraits) -> None:
        check_batch(traits.num_envs, traits.spaces)
        self.num_envs = traits.num_envs
        self.arrays = NumpyArrays() if traits.device is None else TensorArrays(traits.device)
        self.frame: dict[Key, Array] = {}
        self.results: dict[Key, Array] = {}
        self.raw_rewards: dict[str, Array] = {}
        for part in traits.spaces.state:
            self.frame[part.key("state")] = self.zeros(part.shape, part.stored_dtype)
        for group in traits.spaces.groups:
            self._allocate(group, traits)

    def _allocate(self, group: Group, traits: EnvTraits) -> None:
        agents = group.agent_shape
        for part in group.observation:
            self.frame[group.key("observation", part.name)] = self.zeros((*agents, *part.shape), part.stored_dtype)
        if group.masked:
            self.frame[group.key("action_mask")] = ~self.zeros((*agents, group.action.mask_size), bool)
        if traits.gaps:
            self.frame[group.key("mask")] = ~self.zeros((*agents, 1), bool)
        self.results[group.key("reward")] = self.zeros((*agents, 1), np.float32)
        self.results[group.key("terminated")] = self.zeros((*agents, 1), bool)
        self.results[group.key("truncated")] = self.zeros((*agents, 1), bool)
        if traits.shapes_rewards:
            self.raw_rewards[group.name] = self.zeros((*agents, 1), np.float32)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Make an array with an entry of `shape` for each env."""
        return self.arrays.zeros((self.num_envs, *shape), dtype)

    def rows(self, indices: np.ndarray) -> Array:
        """Return these envs as `arrays.put` takes them. For tensors, that is a flag for each env."""
        return self.arrays.rows(indices, self.num_envs)

    def task_reward(self, group: Group) -> Array:
        """Return the array that holds a group's reward without any shaping."""
        return self.raw_rewards.get(group.name, self.results[group.key("reward")])


@dataclass(frozen=True)
class SelfPlay:
    """The policy, for envs in which it meets itself.

    Attributes:
        training: Whether the coming episodes are for training.
        versions: The earlier versions that opponents are drawn from. The list may grow later.
        shortcut: Lets the policy and those versions act through graphs.
        player: A `Player` that acts in place of the actors, where the policy is the user's own code.
    """

    actors: Actors
    explore: bool
    training: bool = False
    versions: Sequence[Actors] = ()
    shortcut: Shortcut | None = None
    player: Any = None


class Farewell(NamedTuple):
    """What an entry of the frame held, at the `place` of one env or agent, when a learner left."""

    key: Key
    place: tuple[int, ...]
    values: np.ndarray


class Backend(Protocol):
    """Steps one kind of env, and writes what it gives into `buffers`.

    A backend that subclasses this gets the methods that are not abstract, which suit a plain list of envs.
    """

    traits: EnvTraits
    buffers: Buffers

    @abstractmethod
    def reset(self, indices: np.ndarray, starts: Iterable[Start]) -> None:
        """Start new episodes in these envs, and write their rows of the frame."""

    @abstractmethod
    def step(self, actions: list[Array], active: np.ndarray) -> None:
        """Apply each group's actions, in the env's units. Envs whose index is not in `active` may be skipped."""

    @abstractmethod
    def info(self, index: int, key: str) -> object:
        """Return an entry of one env's last `info`, or None. Dots lead into nested dicts."""

    @abstractmethod
    def access(self) -> Access:
        """Return the way to the envs' attributes and methods."""

    @abstractmethod
    def close(self) -> None:
        """Release the envs."""

    def raw(self, index: int, agent: str) -> tuple[object, object] | None:
        """Return an agent's newest observation and `info` as one env gave them, or None if the env is a batch."""
        return None

    # Where episodes begin and end.

    def reseed(self, seed: int) -> None:
        """Seed envs that take one seed for all their episodes. The others get one with each reset."""
        return

    def restart(self, ended: np.ndarray, starts: Iterable[Start]) -> None:
        """Go on to the next episode in envs whose last step ended one."""
        self.reset(ended, starts)

    def real_endings(self, ended: np.ndarray) -> np.ndarray:
        """Return those of the envs that have just ended whose step was more than a reset."""
        return ended

    def hides_final_observation(self) -> bool:
        """Whether an episode that the last step ended has no final observation, so that the one before stands in."""
        return False

    def elapsed(self, lengths: np.ndarray) -> np.ndarray:
        """Return how much of the step limit each episode has used, given the steps that `Envs` has taken in it."""
        return lengths

    # Reading `info` in all envs at once.

    def may_have_info(self, key: str) -> bool:
        """Return False if no env's last `info` has this key, where that is quicker to learn than each env's value."""
        return True

    def info_column(self, key: str) -> Array:
        """Return each env's number under a key of the last `info`, or NaN."""
        return np.array([as_number(self.info(index, key)) for index in range(self.traits.num_envs)])

    def info_totals(self, key: str) -> tuple[Array, Array]:
        """Return an entry's sum over the env's own steps within the last step, or NaN, and how many had it."""
        if self.traits.spaces.action_repeat == 1:
            return self.info_column(key), 1
        sums, counts = held_step_keys(key)
        return self.info_column(sums), self.info_column(counts)

    # What a checkpoint holds beside seeds and actions.

    def reward_statistics(self) -> list[Statistics]:
        """Return what reward wrappers have gathered. It also works once the envs are closed."""
        return []

    def load_reward_statistics(self, statistics: list[Statistics]) -> None:
        """Undo `reward_statistics`."""
        return

    def own_state(self) -> State:
        """Return what else it takes to play the episodes in progress again."""
        return {}

    def replaying(self, state: State) -> AbstractContextManager[None]:
        """Return the context in which episodes are played again, given an earlier `own_state`."""
        return nullcontext()

    # For a backend that plays some agents itself.

    def play_as(self, policy: SelfPlay) -> None:
        """Take the policy for the coming episodes."""
        return

    def farewells(self) -> Iterable[Farewell]:
        """Return what the learners that left in the last step saw then, if the others have played on since."""
        return ()

    def with_other_players(self, snapshot: Snapshot) -> Snapshot:
        """Return the learners' episodes with every agent's return, and who played each."""
        return snapshot
