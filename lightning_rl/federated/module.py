"""Federated averaging (McMahan et al., 2017) around any single-agent replay algorithm."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import lightning as L
import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl import internals
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.callbacks.base import RunCallback
from lightning_rl.callbacks.epochs import Epochs
from lightning_rl.callbacks.files import RunFiles
from lightning_rl.callbacks.setup import Setup
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.resume import check_same_model
from lightning_rl.checkpoints.saving import on_every_rank
from lightning_rl.data.federated_module import FederatedDataModule, client_name
from lightning_rl.data.stream import Limits
from lightning_rl.envs.base import Episode
from lightning_rl.errors import NotBuiltError, UsageError, check_count, check_positive, optional
from lightning_rl.federated.callbacks import ClientFiles, ClientMetrics, ClientStates, ClientTimeouts
from lightning_rl.federated.client import Client
from lightning_rl.functional.averaging import average
from lightning_rl.networks.given import copy_modules
from lightning_rl.optim.metrics import mean_metrics
from lightning_rl.policy import Policy
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces
from lightning_rl.state import State

# Independent clients still take turns, so that they are logged and saved in step.
UNMERGED_ROUND = 200
FRAMES, UPDATES, DONE = range(3)


class Federated(Algorithm):
    """Clients train copies of `algorithm` on their own envs, and after each round all take their average.

    The module's own weights are the server's. A step of the Trainer is one round, and `frames` and `updates` are sums
    over the clients.

    Args:
        algorithm: What each client runs, such as `DDPG()`. It is copied, with its weights if it has been built.
        merge_interval: A client's updates in each round. With None, clients train independently, and the first one's
            weights stand in for the server's.
        average_targets: Whether target networks are averaged too. Otherwise each client's trail its own networks.
        client_weights: Each client's weight in the average. By default they are equal.
        participation: The share of the clients that trains in a round. Those that have trained least are chosen, and
            at random among equals.
        save_interval: The rounds between saves of last.ckpt and the clients' files, besides the end of each epoch. By
            default every round, as far as saving then takes under a tenth of the time.
        timeout: The seconds that a process waits for the others before it stops with an error.

    Attributes:
        server: A copy of `algorithm` with the latest average.
        clients: This process's clients by number, once training has started.
        counts: The frames, the updates, and whether it is done, for every client of every process.
    """

    data_module = "FederatedDataModule"
    server: OffPolicyAlgorithm
    counts: Tensor

    def __init__(
        self,
        algorithm: OffPolicyAlgorithm,
        merge_interval: int | None = 200,
        average_targets: bool = False,
        client_weights: Sequence[float] | None = None,
        participation: float = 1.0,
        save_interval: int | None = None,
        timeout: float = 60.0,
    ) -> None:
        super().__init__()
        _check_algorithm(algorithm)
        self.merge_interval = optional(check_count, "merge_interval", merge_interval)
        self.average_targets = average_targets
        if client_weights is not None and np.ndim(client_weights) != 1:
            raise UsageError(f"client_weights must be a list with a number for each client, not {client_weights!r}.")
        self.client_weights = (
            None if client_weights is None else [check_positive("Each of client_weights", x) for x in client_weights]
        )
        self.participation = check_positive("participation", participation, high=1)
        self.save_interval = optional(check_count, "save_interval", save_interval)
        self.timeout = check_positive("timeout", timeout)
        self.clients: dict[int, Client] = {}

    def __getstate__(self) -> State:
        """Leave the clients out of a copy of the model."""
        return super().__getstate__() | {"clients": {}}

    @classmethod
    def misfit(cls, spaces: Spaces) -> str | None:
        """Leave it to the clients' algorithm."""
        return None

    def build_networks(self, spaces: Spaces) -> None:
        """Make the server's networks."""
        algorithm = self.arguments["algorithm"]
        if algorithm.built and algorithm.spaces != spaces:
            raise UsageError(f"The algorithm was built for {algorithm.spaces}, but the data has {spaces}.")
        server = copy_modules(algorithm)
        server = server if server.built else server.build(spaces)
        for module in server.modules():
            if getattr(module, "track_running_stats", False):
                raise UsageError(
                    f"{type(module).__name__} keeps running statistics, which the server cannot have. Use LayerNorm."
                )
        # Its parts become this module's own, so the weights have the names that a plain run gives them.
        vars(self)["server"] = server
        for name, part in (*server.named_children(), *server.named_parameters(recurse=False)):
            setattr(self, name, part)

    def use_optimizer(
        self, optimizer: partial[Optimizer] | None = None, lr_scheduler: partial[LRScheduler] | None = None
    ) -> Self:
        """Choose the clients' optimiser."""
        if lr_scheduler is not None:
            raise UsageError("A federation's clients follow their algorithm's schedule. Set that, and no lr_scheduler.")
        return super().use_optimizer(optimizer)

    def _built_server(self) -> OffPolicyAlgorithm:
        if not self.built:
            raise NotBuiltError
        return self.server.to(self.device)

    def policy(self, deterministic: bool = True) -> Policy:
        """Return the server's policy."""
        return self._built_server().policy(deterministic)

    def loss(self, batch: TensorDict) -> Tensor:
        """Return the algorithm's loss with the server's weights."""
        return self._built_server().loss(batch)

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        return self._built_server().episode_values(episode)

    @property
    def data(self) -> FederatedDataModule:
        """The DataModule of the run in progress."""
        return self.trainer.datamodule

    def start_afresh(self) -> None:
        """Begin a new run from rank 0's present weights, or from the algorithm's `initial_weights`."""
        self.counts = torch.zeros(len(self.data.clients), 3, dtype=torch.int64)
        self._built_server().start_afresh()
        weights = {name: value.cpu() for name, value in self.server.state_dict().items()}
        self.server.load_state_dict(self.trainer.strategy.broadcast(weights))

    def open_clients(self, data: FederatedDataModule, limits: Limits) -> None:
        """Start this process's clients from the server's weights."""
        self.clients = {}
        for number, own in data.own.items():
            model = copy_modules(self.server).to(self.device)
            if self.optimizer_choice.optimizer is not None:
                model.use_optimizer(self.optimizer_choice.optimizer)
            model.frames, model.updates = self.counts[number, :DONE].tolist()
            self.clients[number] = Client(client_name(number), model, own, self.trainer, limits)
        self.count_progress()

    def count_progress(self) -> None:
        """Tell every process how far each client has come."""
        own = torch.zeros_like(self.counts)
        for number, client in self.clients.items():
            own[number] = torch.tensor([client.model.frames, client.model.updates, client.done])
        self.counts = self.data.world.sum(own)
        self.frames, self.updates = self.counts[:, :DONE].sum(0).tolist()

    def all_done(self) -> bool:
        """Whether every client has reached the end of its run."""
        return bool(self.counts[:, DONE].all())

    def running_episodes(self) -> list[Episode]:
        """Return the episodes in progress of this process's clients."""
        return [episode for client in self.clients.values() for episode in client.stream.running_episodes()]

    @property
    def _clients_per_round(self) -> int:
        return max(1, round(self.participation * len(self.data.clients)))

    def planned_updates(self, rounds: int) -> int:
        """Return the updates that all clients together make in so many rounds."""
        return rounds * self._clients_per_round * (self.merge_interval or UNMERGED_ROUND)

    def train_clients(self) -> TensorDict:
        """Choose the round's clients, as every process does alike, and train those that are here."""
        counts = self.counts.tolist()
        rng = np.random.default_rng(derive_seed(self.data.run_seed, "participants", self.updates))
        waiting = [number for number in rng.permutation(len(counts)).tolist() if not counts[number][DONE]]
        chosen = sorted(sorted(waiting, key=lambda number: counts[number][UPDATES])[: self._clients_per_round])

        def train() -> None:
            for number in chosen:
                if number in self.clients:
                    self.clients[number].train(self.merge_interval or UNMERGED_ROUND)

        on_every_rank(self.data.world, train)
        self.count_progress()
        return TensorDict({"chosen": torch.tensor(chosen)})

    def training_step(self, batch: TensorDict) -> None:  # type: ignore[override]
        if self.merge_interval is None:
            self.server.load_state_dict(next(iter(self.clients.values())).model.state_dict())
        else:
            self.merge(batch["chosen"].tolist())
        internals.count_updates(self.trainer, 1)

    @torch.no_grad()
    def merge(self, chosen: Sequence[int]) -> None:
        """Give the server and all clients the weighted mean of the chosen clients' parameters."""
        weights = self.client_weights or [1.0] * len(self.counts)
        total = sum(weights[number] for number in chosen)
        members = [(weights[n] / total, self._shared(self.clients[n].model)) for n in chosen if n in self.clients]
        mean = average(self._shared(self.server), members, self.data.world)
        for model in (self.server, *(client.model for client in self.clients.values())):
            torch._foreach_copy_(self._shared(model), mean)
        if not self.average_targets:
            self.server.move_targets(1.0)  # For a run or a client that starts from the server's weights.

    def _shared(self, model: OffPolicyAlgorithm) -> list[Tensor]:
        trained: list[Tensor] = [weights for weights in model.parameters() if weights.requires_grad]
        return [*trained, *model.targets.parameters()] if self.average_targets else trained

    def score(self, data: FederatedDataModule) -> dict[str, float]:  # type: ignore[override]
        """Play on every client's env and on the held-out ones, and return the metrics that are logged under "eval/"."""
        server = self._built_server()
        players = {n: client.model for n, client in self.clients.items()} if self.merge_interval is None else {}
        own = {number: players.get(number, server).score(envs) for number, envs in data.own.items()}
        others = [server.score(envs)["return"] for envs in data.held_out] if data.world.rank == 0 else []
        ranks = data.world.gather((own, others))
        each = dict(sorted(pair for scores, _ in ranks for pair in scores.items()))
        metrics = mean_metrics(each.values())
        for name in ("return", "length"):  # The deviation over all clients' episodes, from each client's moments.
            variances = [x[f"{name}_std"] ** 2 + (x[name] - metrics[name]) ** 2 for x in each.values()]
            metrics[f"{name}_std"] = float(np.sqrt(np.mean(variances)))
        metrics |= {f"return/{client_name(number)}": scores["return"] for number, scores in each.items()}
        if held_out := ranks[0][1]:
            metrics["held_out_return"] = float(np.mean(held_out))
            metrics |= {f"held_out_return/variant_{number}": value for number, value in enumerate(held_out)}
        return metrics

    def run_callbacks(self, trainer: L.Trainer) -> list[RunCallback]:
        # Lightning refuses the Trainer's clipping and accumulation if it sees manual optimisation before `setup`. The
        # clients apply both.
        self.automatic_optimization = True
        kinds = (Setup, ClientStates, RunFiles, Epochs, ClientMetrics, ClientTimeouts, ClientFiles)
        return [kind(trainer, self) for kind in kinds]

    def setup(self, stage: str) -> None:
        if not isinstance(self.data, FederatedDataModule):
            raise UsageError("Federated learns from a FederatedDataModule. Pass one as the data.")
        if self.client_weights is not None and len(self.client_weights) != len(self.data.clients):
            raise UsageError(
                f"client_weights has {len(self.client_weights)} entries for {len(self.data.clients)} clients."
            )
        self.automatic_optimization = False
        super().setup(stage)

    def configure_optimizers(self) -> Any:
        return []  # Lightning would put the clients' optimisers in the server's checkpoint.

    def on_load_checkpoint(self, checkpoint: State) -> None:
        super().on_load_checkpoint(checkpoint)
        section = checkpoint[SECTION]
        if self.trainer.state.fn == "fit" and section["run"]:
            inner = {"model": section["model"]["init_args"]["algorithm"], "spaces": section["spaces"]}
            check_same_model(self.server, inner, checkpoint["state_dict"])
            self.counts = torch.tensor(section["run"]["counts"])
            if len(self.counts) != len(self.data.clients):
                raise UsageError(
                    f"The run has {len(self.counts)} clients, and cannot be resumed with {len(self.data.clients)}. To "
                    "start from its weights alone, give the algorithm initial_weights."
                )


def _check_algorithm(algorithm: object) -> None:
    if isinstance(algorithm, type):
        raise UsageError(f"algorithm must be an object, not a class: Federated({algorithm.__name__}()).")
    if not isinstance(algorithm, OffPolicyAlgorithm) or algorithm.multi_agent:
        raise UsageError(
            f"Federated needs a single-agent algorithm with a replay, not {type(algorithm).__name__}. "
            "Use DDPG, TD3, SAC or DQN."
        )
    if algorithm.scaling == "running":
        raise UsageError(
            "observation_scaling='running' keeps statistics of a client's experience, which the server cannot have. "
            "Use 'bounds' or 'none'."
        )
