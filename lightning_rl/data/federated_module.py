"""Envs for a federation: one variant for each client, and others that no client trains on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

from tensordict import TensorDict

from lightning_rl.arguments import to_plain, unsaved
from lightning_rl.data import checksums
from lightning_rl.data.base import world_of
from lightning_rl.data.env_control import EnvControl
from lightning_rl.data.evaluation import Evaluator
from lightning_rl.data.learner import Learner, Limits, Player, Run
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.data.streams import Stream
from lightning_rl.distributed import World
from lightning_rl.envs.lookup import EnvLike, is_ready
from lightning_rl.errors import UsageError, check_count
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces

VARIATIONS = ("env", "client_env_kwargs", "held_out_env", "held_out_env_kwargs", "left_out", "best_metric")
# No mean leaves a client that covers fewer episodes. Of two, the mean and the deviation would give away both returns.
FEWEST_EPISODES = 3


def client_name(number: int) -> str:
    """Return a client's name in metrics, files and messages."""
    return f"client_{number}"


class Federation(Protocol):
    """All that the data side knows of `Federated`, which documents the members."""

    def open_clients(self, data: "FederatedDataModule", limits: Limits) -> int | None: ...

    def train_clients(self) -> TensorDict: ...

    def frames_per_client(self) -> int: ...

    def all_done(self) -> bool: ...


class FederationStream(Stream):
    """Each round lets clients train in their own loops. Its one batch says who did, for the merge."""

    def __init__(self, federation: Federation, run: Run) -> None:
        super().__init__(run)
        self.federation = federation

    @property
    def position(self) -> int:
        return self.federation.frames_per_client()

    @property
    def finished(self) -> bool:
        return self.federation.all_done()

    def collect(self) -> TensorDict:
        return self.federation.train_clients()


class _EveryClient(EnvControl):
    """Passes each request on to this process's clients, and joins their results."""

    def __init__(self, data: "FederatedDataModule", kind: str) -> None:
        self.data = data
        self.kind = kind
        self.values = {}

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        return tuple(x for own in self.data.own.values() for x in getattr(own, self.kind).call(name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return tuple(x for own in self.data.own.values() for x in getattr(own, self.kind).get_attr(name))

    def set_attr(self, name: str, values: object) -> None:
        for own in self.data.clients:
            getattr(own, self.kind).set_attr(name, values)


class FederatedDataModule(RolloutDataModule):
    """Gives each client of `Federated` its own envs. A process makes only those of its own clients.

    It takes all arguments of `RolloutDataModule`, and they apply to each client: `total_frames`, `frames_per_epoch`,
    `num_envs` and `eval_episodes` count for one. An evaluation plays at least 3 episodes, so that none can be told.

    Args:
        env: The env of all clients, or a list with each client's.
        client_env_kwargs: Each client's keyword arguments for its env, on top of `env_kwargs`.
        held_out_env: The env of the variants that no client trains on, or a list with each variant's. By default `env`.
        held_out_env_kwargs: Each held-out variant's keyword arguments, on top of `env_kwargs`.
        left_out: The numbers of the clients that stay away from this `fit`. Their envs are not made, and their saved
            state is kept for a later one.

    Attributes:
        clients: Each client's data. No env is made until it is used.
        held_out: The same for the held-out variants.
    """

    has_clients = True

    def __init__(
        self,
        env: Sequence[EnvLike] | EnvLike,
        client_env_kwargs: Sequence[dict[str, Any]] | None = None,
        held_out_env: Sequence[EnvLike] | EnvLike | None = None,
        held_out_env_kwargs: Sequence[dict[str, Any]] | None = None,
        left_out: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        variants = self._variants = _variants(env, client_env_kwargs, "env", "client_env_kwargs")
        if not variants:
            raise UsageError(
                "There are no clients. Give client_env_kwargs, as [{'g': 8}, {'g': 12}], or a list of envs as env."
            )
        if any(is_ready(each) for each, _ in variants):
            raise UsageError(
                "A federation makes each client's envs itself, so it takes no ready env. Pass classes or factories."
            )
        super().__init__(variants[0][0], **kwargs)
        self.clients = [self._data_for(*variant) for variant in variants]
        self.left_out = _check_left_out(left_out, len(variants))
        self.evaluator = Evaluator(self.clients[0].evaluator.maker, self.eval_episodes, self._check_eval_spaces)
        self.training_envs = _EveryClient(self, "training_envs")
        self.evaluation_envs = _EveryClient(self, "evaluation_envs")
        self._spaces: Spaces | None = None
        if held_out_env is None and held_out_env_kwargs and isinstance(env, list | tuple):
            raise UsageError("The clients have different envs, so held_out_env_kwargs needs a held_out_env.")
        if held_out_env is not None and not isinstance(held_out_env, list | tuple):
            held_out_env_kwargs = held_out_env_kwargs or [{}]
        others = _variants(held_out_env or variants[0][0], held_out_env_kwargs, "held_out_env", "held_out_env_kwargs")
        self.held_out = [self._data_for(*variant) for variant in others]

    def identity(self) -> dict[str, Any]:
        """Give each client's env its own entries, so that one more client is no change."""
        shared = super().identity()
        shared = {
            name: x for name, x in shared.items() if name != "env" and not name.startswith("the checksum of env ")
        }
        return shared | _env_identities(self._variants)

    def check_order(self, saved: dict[str, Any]) -> None:
        """Refuse to go on if a client now has the env that another had, as each has its own replay and optimiser.

        Args:
            saved: An earlier `identity`.
        """
        now = self.identity()

        def had(number: int, other: int) -> bool:
            """Whether `other` had the env that `number` has."""
            pairs = zip(_env_keys(number), _env_keys(other), strict=True)
            same = [now.get(mine) == saved[theirs] for mine, theirs in pairs if theirs in saved]
            return bool(same) and all(same)

        moved = [number for number in range(len(self.clients)) if not had(number, number)]
        for number in moved:
            for other in (other for other in moved if had(number, other)):
                raise UsageError(
                    f"{client_name(number)} now has the env that {client_name(other)} had, but would go on with its "
                    "own replay. Put the clients back in their order. New ones go at the end, and those that stay away "
                    "are named in left_out."
                )

    def _data_for(self, env: EnvLike, env_kwargs: Mapping[str, object]) -> RolloutDataModule:
        shared = {name: value for name, value in self.arguments.items() if name not in VARIATIONS}
        shared["env_kwargs"] = {**self.maker.kwargs, **env_kwargs}
        if shared.get("eval_episodes") in range(1, FEWEST_EPISODES):
            shared["eval_episodes"] = FEWEST_EPISODES
        return RolloutDataModule(env, **shared)

    @property
    def own(self) -> dict[int, RolloutDataModule]:
        """This process's clients by number, without those that are left out."""
        return {number: self.clients[number] for number in self.dealt if number not in self.left_out}

    @property
    def dealt(self) -> range:
        """The numbers of the clients that live in this process. They are dealt to the ranks in turn."""
        return range(self.world.rank, len(self.clients), self.world.size)

    @property
    def spaces(self) -> Spaces:
        return self._spaces or next(iter(self.own.values())).spaces

    def setup(self, stage: str) -> None:
        self.stream = None
        self.join(world_of(self.trainer) if self.trainer else World())
        if len(self.clients) < self.world.size:
            raise UsageError(
                f"{self.world.size} processes cannot share {len(self.clients)} clients. Use fewer devices or nodes."
            )
        self._seed_variants()
        self._check_variants(stage)

    def _check_instance(self, world: World) -> None:
        """Look up no env here, as the first client may be left out or live on another host."""

    def _seed_variants(self) -> None:
        """Give each variant a seed that no other affects. The first client has the run's own, as a plain run has."""
        for number, data in enumerate(self.clients):
            data.fix_seed(derive_seed(self.run_seed, "client", number) if number else self.run_seed)
        for number, data in enumerate(self.held_out):
            data.fix_seed(derive_seed(self.run_seed, "held out", number))

    def _check_variants(self, stage: str) -> None:
        """Make each env once, on its own rank, and raise on all ranks if one fails or differs."""
        named = {client_name(number): data for number, data in self.own.items()}
        if self.world.rank == 0:
            named |= {f"held-out variant {number}": data for number, data in enumerate(self.held_out)}
        found: dict[str, Spaces | str] = {}
        for name, data in named.items():
            try:
                data.setup(stage)
                found[name] = data.spaces
            except UsageError as error:
                found[name] = str(error)
        found = {name: result for rank in self.world.gather(found) for name, result in rank.items()}
        for name, result in found.items():
            if isinstance(result, str):
                raise UsageError(f"{name}: {result}")
        leader = client_name(min(set(range(len(self.clients))) - set(self.left_out)))
        first = self._spaces = cast(Spaces, found[leader])
        if odd := [name for name, spaces in found.items() if spaces != first]:
            raise UsageError(
                f"The spaces of {', '.join(odd)} differ from those of {leader}, and one policy must serve all: "
                f"{odd[0]} has {found[odd[0]]}, but {leader} has {first}."
            )

    def open_stream(self, learner: Learner, limits: Limits) -> Stream:
        federation = cast(Federation, learner)
        self._seed_variants()  # A resumed run's seed is known only by now.
        updates = federation.open_clients(self, limits)
        sizes = [(data.stream.run.total, data.stream.run.epoch_length) for data in self.own.values() if data.stream]
        total, epoch_length = next(size for rank in self.world.gather(sizes[:1]) for size in rank)
        return FederationStream(federation, Run(self.run_seed, self.world, 0, total, epoch_length, updates))

    def planned_run(self, learner: Learner, limits: Limits) -> None:
        """Return nothing: the number of rounds depends on which clients take part."""

    def client_of(self, episode: int) -> int:
        """Return the client on whose env an episode of `predict` is played. This process's take turns."""
        if not (own := list(self.own)):
            raise UsageError(f"All clients of process {self.world.rank} are left out. Predict with one process.")
        return own[episode // self.world.size % len(own)]

    def play_episode(self, learner: Player, number: int) -> dict[str, Any]:
        return self.clients[self.client_of(number)].play_episode(learner, number)

    def batches(self, model: Learner, max_steps: int | None = None) -> Iterator[TensorDict]:
        raise UsageError("A federation has no batches of its own. Use a Trainer, or one client: data.clients[0].")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.training_envs.get_attr(name)

    def env_controls(self) -> dict[str, EnvControl]:
        return {
            f"{client_name(number)}/{name}": control
            for number, data in enumerate(self.clients)
            for name, control in data.env_controls().items()
        }

    def close(self) -> None:
        for data in (*self.clients, *self.held_out):
            data.close()


def _env_keys(number: int) -> tuple[str, str]:
    """Name the entries of `identity` for a client's env: as plain values, and as a checksum where those fall short."""
    return f"the env of {client_name(number)}", f"the checksum of {client_name(number)}'s env {checksums.VERSION}"


def _env_identities(variants: Sequence[tuple[EnvLike, Mapping[str, Any]]]) -> dict[str, Any]:
    identity = {}
    for number, (env, kwargs) in enumerate(variants):
        plain, checksum = _env_keys(number)
        identity[plain] = to_plain({"env": env, "env_kwargs": kwargs})
        if unsaved(identity[plain]):
            identity[checksum] = checksums.contents([env, kwargs])
    return identity


def _check_left_out(left_out: Sequence[int], clients: int) -> list[int]:
    if not isinstance(left_out, list | tuple):
        raise UsageError(f"left_out must be a list of clients' numbers, as [2], not {left_out!r}.")
    numbers = sorted({check_count("Each of left_out", number, low=0) for number in left_out})
    if numbers and numbers[-1] >= clients:
        raise UsageError(f"left_out names client {numbers[-1]}, but the clients are numbered from 0 to {clients - 1}.")
    if len(numbers) == clients:
        raise UsageError("left_out names every client. Keep at least one.")
    return numbers


def _variants(env: Any, each: Any, env_key: str, kwargs_key: str) -> list[tuple[EnvLike, Mapping[str, Any]]]:
    """Pair one env, or a list of them, with a list of keyword arguments."""
    if each is not None and not (isinstance(each, list | tuple) and all(isinstance(x, Mapping) for x in each)):
        raise UsageError(f"{kwargs_key} must be a list of dicts, as [{{'g': 8}}, {{'g': 12}}], not {each!r}.")
    if not isinstance(env, list | tuple):
        return [(env, kwargs) for kwargs in each or ()]
    if each is not None and len(each) != len(env):
        raise UsageError(f"{env_key} lists {len(env)} envs, but {kwargs_key} has {len(each)} entries. Make them equal.")
    return list(zip(env, each or [{}] * len(env), strict=True))
