"""Envs for a federation: one variant for each client, and others that no client trains on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from tensordict import TensorDict

from lightning_rl.arguments import to_plain
from lightning_rl.data.base import world_of
from lightning_rl.data.learner import Learner, Run
from lightning_rl.data.rollout_module import RolloutDataModule
from lightning_rl.data.stream import Limits, Stream
from lightning_rl.distributed import World
from lightning_rl.envs.base import Episode
from lightning_rl.envs.lookup import EnvLike
from lightning_rl.errors import UsageError
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces

VARIATIONS = ("env", "client_env_kwargs", "held_out_env", "held_out_env_kwargs")


def client_name(number: int) -> str:
    """Return a client's name in metrics, files and messages."""
    return f"client_{number}"


@runtime_checkable
class Federation(Protocol):
    """All that the data side knows of `Federated`, which documents the members."""

    def open_clients(self, data: "FederatedDataModule", limits: Limits) -> None: ...

    def train_clients(self) -> TensorDict: ...

    def planned_updates(self, rounds: int) -> int: ...

    def all_done(self) -> bool: ...

    def running_episodes(self) -> list[Episode]: ...


class FederationStream(Stream):
    """Each round lets clients train on their own streams. Its one batch says who did, for the merge."""

    def __init__(self, federation: Any, run: Run, clients: int, epoch_length: int | None, updates: int | None) -> None:
        self.federation: Federation = federation
        self.clients = clients
        super().__init__(federation, run, epoch_length, updates)

    @property
    def position(self) -> int:
        return self.learner.frames // self.clients

    @property
    def finished(self) -> bool:
        return self.federation.all_done()

    def running_episodes(self) -> list[Episode]:
        return self.federation.running_episodes()

    def _gather(self) -> TensorDict:
        return self.federation.train_clients()

    def _make_batches(self, experience: TensorDict) -> Iterator[TensorDict]:
        yield experience


class FederatedDataModule(RolloutDataModule):
    """Gives each client of `Federated` its own envs. A process makes only those of its own clients.

    It takes all arguments of `RolloutDataModule`, and they apply to each client: `total_frames`, `frames_per_epoch`,
    `num_envs` and `eval_episodes` count for one.

    Args:
        env: The env of all clients, or a list with each client's.
        client_env_kwargs: Each client's keyword arguments for its env, on top of `env_kwargs`.
        held_out_env: The env of the variants that only evaluate the server's policy, or a list with each variant's. By
            default `env`.
        held_out_env_kwargs: Each held-out variant's keyword arguments, on top of `env_kwargs`.

    Attributes:
        clients: Each client's data. No env is made until it is used.
        held_out: The same for the held-out variants, which rank 0 plays.
    """

    def __init__(
        self,
        env: EnvLike | Sequence[EnvLike],
        client_env_kwargs: Sequence[dict[str, Any]] | None = None,
        held_out_env: EnvLike | Sequence[EnvLike] | None = None,
        held_out_env_kwargs: Sequence[dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        variants = _variants(env, client_env_kwargs, "env", "client_env_kwargs")
        if not variants:
            raise UsageError(
                "There are no clients. Give client_env_kwargs, as [{'g': 8}, {'g': 12}], or a list of envs as env."
            )
        super().__init__(variants[0][0], **kwargs)
        self.clients = [self._data_for(*variant) for variant in variants]
        self.eval_recipe = self.clients[0].eval_recipe
        if held_out_env is None and held_out_env_kwargs and isinstance(env, list | tuple):
            raise UsageError("The clients have different envs, so held_out_env_kwargs needs a held_out_env.")
        if held_out_env is not None and not isinstance(held_out_env, list | tuple):
            held_out_env_kwargs = held_out_env_kwargs or [{}]
        others = _variants(held_out_env or variants[0][0], held_out_env_kwargs, "held_out_env", "held_out_env_kwargs")
        self.held_out = [self._data_for(*variant) for variant in others]

    def identity(self) -> dict[str, Any]:
        return super().identity() | to_plain({"client_env_kwargs": self.arguments.get("client_env_kwargs")})

    def check_serves(self, learner: Learner) -> None:
        if not isinstance(learner, Federation):
            name = type(learner).__name__
            raise UsageError(f"A FederatedDataModule needs a federation. Pass Federated({name}()) as the model.")

    def _data_for(self, env: EnvLike, env_kwargs: Mapping[str, object]) -> RolloutDataModule:
        shared = {name: value for name, value in self.arguments.items() if name not in VARIATIONS}
        shared["env_kwargs"] = {**self.recipe.kwargs, **env_kwargs}
        return RolloutDataModule(env, **shared)

    @property
    def own(self) -> dict[int, RolloutDataModule]:
        """This process's clients by number. They are dealt to the ranks in turn."""
        return {n: self.clients[n] for n in range(self.world.rank, len(self.clients), self.world.size)}

    @property
    def spaces(self) -> Spaces:
        return self.clients[self.world.rank].spaces

    def setup(self, stage: str) -> None:
        self.stream = None
        self.join(world_of(self.trainer) if self.trainer else World())
        if len(self.clients) < self.world.size:
            raise UsageError(
                f"{self.world.size} processes cannot share {len(self.clients)} clients. Use fewer devices or nodes."
            )
        self._seed_variants()
        self._check_variants(stage)

    def _seed_variants(self) -> None:
        """Give each variant a seed that no other affects. The first client has the run's own, as a plain run has."""
        for number, data in enumerate(self.clients):
            data.seed = data.run_seed = derive_seed(self.run_seed, "client", number) if number else self.run_seed
        for number, data in enumerate(self.held_out):
            data.seed = data.run_seed = derive_seed(self.run_seed, "held out", number)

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
        first = found[client_name(0)]
        if odd := [name for name, spaces in found.items() if spaces != first]:
            raise UsageError(
                f"The spaces of {', '.join(odd)} differ from those of {client_name(0)}, and one policy must serve all: "
                f"{odd[0]} has {found[odd[0]]}, but {client_name(0)} has {first}."
            )

    def open_stream(self, learner: Learner, limits: Limits) -> Stream:
        assert isinstance(learner, Federation)
        self._seed_variants()  # A resumed run's seed is known only by now.
        updates = limits.max_steps and learner.planned_updates(limits.max_steps)
        each = updates and math.ceil(updates / len(self.clients))
        learner.open_clients(self, Limits(each, limits.max_epochs, limits.accumulate))
        first: Any = self.clients[self.world.rank].stream
        run = Run(self.run_seed, self.world, total=first.run.total)
        return FederationStream(learner, run, len(self.clients), first.epoch_length, updates)

    def plan(self, learner: Learner, limits: Limits) -> None:
        """Return nothing: the number of rounds depends on which clients take part."""

    def play_episode(self, learner: Learner, number: int) -> dict[str, Any]:
        """Play on the clients' envs in turn."""
        own = list(self.own.values())
        return own[number // self.world.size % len(own)].play_episode(learner, number)

    def batches(self, model: Learner, max_steps: int | None = None) -> Iterator[TensorDict]:
        raise UsageError("A federation has no batches of its own. Use a Trainer, or one client: data.clients[0].")

    def close(self) -> None:
        for data in (*self.clients, *self.held_out):
            data.close()


def _variants(env: Any, each: Any, env_key: str, kwargs_key: str) -> list[tuple[EnvLike, Mapping[str, Any]]]:
    """Pair one env, or a list of them, with a list of keyword arguments."""
    if each is not None and not (isinstance(each, list | tuple) and all(isinstance(x, Mapping) for x in each)):
        raise UsageError(f"{kwargs_key} must be a list of dicts, as [{{'g': 8}}, {{'g': 12}}], not {each!r}.")
    if not isinstance(env, list | tuple):
        return [(env, kwargs) for kwargs in each or ()]
    if each is not None and len(each) != len(env):
        raise UsageError(f"{env_key} lists {len(env)} envs, but {kwargs_key} has {len(each)} entries. Make them equal.")
    return list(zip(env, each or [{}] * len(env), strict=True))
