"""Federated averaging (McMahan et al., 2017) around any single-agent algorithm that learns in an env."""

import copy
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import lightning as L
import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl import internals
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.resume import check_same_model
from lightning_rl.checkpoints.saving import on_every_rank
from lightning_rl.data.federated_module import FederatedDataModule, client_name
from lightning_rl.data.learner import Limits
from lightning_rl.errors import NotBuiltError, RunError, UsageError, check_count, check_positive, optional
from lightning_rl.federated.callbacks import ClientDiagnosis, ClientFiles, ClientLogging, ClientStates, ClientTimeouts
from lightning_rl.federated.client import Client, small_checkpoint
from lightning_rl.federated.merging import Contributions, FedAvg, MergeRule
from lightning_rl.federated.roster import DONE, Roster
from lightning_rl.federated.scoring import load_client_models, on_device, score_held_out, summarize_clients
from lightning_rl.federated.sharing import Parts, pool_statistics
from lightning_rl.files import Location
from lightning_rl.networks.given import copy_modules
from lightning_rl.policy import Policy
from lightning_rl.seeding import derive_seed
from lightning_rl.spaces import Spaces
from lightning_rl.state import State
from lightning_rl.training.callback import RunCallback
from lightning_rl.training.files import RunFiles
from lightning_rl.training.setup import Setup
from lightning_rl.training.steps import Epochs, GraphChecks

# Independent clients still take turns, so that they are logged and saved in step.
UNMERGED_ROUND = 200
ASK_A_CLIENT = "Use a client's checkpoint, such as checkpoints/clients/client_0.ckpt."
FOR_MERGING = ("average_targets", "client_weights", "merge_rule", "fine_tune_frames", "keep_interval")


class Federated(Algorithm):
    """Clients train copies of `algorithm` on their own envs, and after each round all take their average.

    The module's own weights are the server's. A step of the Trainer is one round, and `frames` and `updates` are sums
    over the clients.

    Args:
        algorithm: What each client runs, such as `DDPG()` or `PPO()`. It is copied, with its weights if it has any.
        merge_interval: A client's updates in each round; an on-policy one goes on to the end of its rollout, unless
            the rule is `SharedAdam`. With None, clients train independently, and the first stands in for the server.
        average_targets: Whether target networks are averaged too. Otherwise each client's trail its own networks,
            or with `SharedAdam` the server's.
        client_weights: Each client's weight in the average. By default they are equal.
        participation: The share of the clients that trains in a round. Those that have trained least are chosen, and
            at random among equals.
        save_interval: The rounds between saves of last.ckpt and the clients' files, besides the end of each epoch. By
            default every round, as far as saving then takes under a tenth of the time.
        timeout: The seconds that a process waits for the others before it stops with an error. It must exceed the
            difference between the lengths of two processes' rounds.
        private: The parts that never leave a client, by words from the keys of `state_dict`: "critics", "head".
        merge_rule: How the server's parameters follow from the clients'. `SharedAdam()` learns best, with a
            `merge_interval` of 10. The default is `FedAvg()`, which sends the least.
        fine_tune_frames: So many of a client's `total_frames` come after the last merge, rounded up to whole rollouts.
        drop_failed_clients: Whether a client whose env raises an error is left out from then on, with a warning.
        log_clients: Whether each client's own metrics and replay size are logged, beside their means.
        keep_interval: If set, the server's weights are kept in a file of their own after every so many merges.

    Attributes:
        server: A copy of `algorithm` with the latest average.
        clients: This process's clients by number, once training has started.
        client_models: Their models, or those that were saved with a checkpoint that is being evaluated.
        shares_policy: Whether no part of the policy is private, once the networks exist.
        roster: Who takes part, and how far each has come, for every client of every process.
        away: The saved state of this process's clients that are left out or were dropped, by name.
        merge_state: What the merge rule keeps from one merge to the next.
    """

    data_module = "FederatedDataModule"
    fixed_arguments = (*Algorithm.fixed_arguments, "private")
    compile_safe = True
    server: Algorithm

    def __init__(
        self,
        algorithm: Algorithm,
        merge_interval: int | None = 200,
        average_targets: bool = False,
        client_weights: Sequence[float] | None = None,
        participation: float = 1.0,
        save_interval: int | None = None,
        timeout: float = 60.0,
        private: Sequence[str] = (),
        merge_rule: MergeRule | None = None,
        fine_tune_frames: int = 0,
        drop_failed_clients: bool = False,
        log_clients: bool = False,
        keep_interval: int | None = None,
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
        if not (isinstance(private, list | tuple) and all(isinstance(name, str) for name in private)):
            raise UsageError(f"private must be a list of names, as ['critics'], not {private!r}.")
        if not isinstance(merge_rule, MergeRule | None):
            raise UsageError(f"merge_rule must be an object of a MergeRule class, as FedAvg(), not {merge_rule!r}.")
        self.private = list(private)
        self.merge_rule = merge_rule or FedAvg()
        self.fine_tune_frames = check_count("fine_tune_frames", fine_tune_frames, low=0)
        self.drop_failed_clients = drop_failed_clients
        self.log_clients = log_clients
        self.keep_interval = optional(check_count, "keep_interval", keep_interval)
        if merge_interval is None:
            self.warn_unused(FOR_MERGING, "with merge_interval=None")
        elif not algorithm.off_policy:
            self.warn_unused(["average_targets"], f"for {type(algorithm).__name__}, which has no target networks")
        self.roster = Roster()
        self.merge_state: dict[str, Tensor] = {}
        self.clients: dict[int, Client] = {}
        self.away: dict[str, State] = {}
        self.client_models: dict[int, Algorithm] = {}
        self._parts: dict[Algorithm, Parts] = {}

    def __getstate__(self) -> State:
        """Leave the clients out of a copy of the model."""
        return super().__getstate__() | {name: {} for name in ("clients", "away", "client_models", "_parts")}

    @classmethod
    def misfit(cls, spaces: Spaces) -> str | None:
        """Leave it to the clients' algorithm."""
        return None

    def build_networks(self, spaces: Spaces) -> None:
        """Make the server's networks."""
        algorithm = self.arguments["algorithm"]
        if algorithm.built and algorithm.spaces != spaces:
            raise UsageError(f"The algorithm was built for {algorithm.spaces}, but the data has {spaces}.")
        if algorithm.initial_weights is not None:
            self._own_algorithm().take_initial_settings(spaces)
        server = copy_modules(self.arguments["algorithm"])
        server = server if server.built else server.build(spaces)
        parts = self._parts_of(server)
        parts.check()
        self.shares_policy = not parts.is_private(server.actors)
        # Its parts become this module's own, so the weights have the names that a plain run gives them.
        vars(self)["server"] = server
        for name, part in (*server.named_children(), *server.named_parameters(recurse=False)):
            setattr(self, name, part)

    def _own_algorithm(self) -> Algorithm:
        """Put a copy in the place of the user's algorithm, so that stored settings leave theirs as it is."""
        self.arguments["algorithm"] = copy_modules(self.arguments["algorithm"])
        return self.arguments["algorithm"]

    def take_settings(self, stored: State, keep: Collection[str] = ()) -> None:
        """Take the unset arguments of the clients' algorithm too."""
        self.take_over_attributes()
        inner = stored["init_args"].get("algorithm", stored)  # `test` can also be given a plain run's checkpoint.
        if self.built:
            self.server.take_settings(inner, keep)
        self._own_algorithm().take_settings(inner, keep)
        super().take_settings(stored, keep)

    def unusual_arguments(self) -> dict[str, Any]:
        inner = self.arguments["algorithm"].unusual_arguments()
        return super().unusual_arguments() | {f"algorithm.{name}": value for name, value in inner.items()}

    def _parts_of(self, model: Algorithm) -> Parts:
        return Parts(model, self.private, self.average_targets)

    def use_optimizer(
        self, optimizer: partial[Optimizer] | None = None, lr_scheduler: partial[LRScheduler] | None = None
    ) -> Self:
        """Choose the clients' optimiser."""
        if lr_scheduler is not None:
            raise UsageError("A federation's clients follow their algorithm's schedule. Set that, and no lr_scheduler.")
        return super().use_optimizer(optimizer)

    def _built_server(self) -> Algorithm:
        if not self.built:
            raise NotBuiltError
        return on_device(self.server, self.device)

    def require_policy(self) -> None:
        """Refuse to go on if a part of the policy is private, since the server's copy of that was never trained."""
        self._built_server()
        if not self.shares_policy:
            raise UsageError(f"The server has no policy, as private={self.private} keeps a part of it. {ASK_A_CLIENT}")

    def policy(self, deterministic: bool = True) -> Policy:
        """Return the server's policy."""
        self.require_policy()
        return self.server.policy(deterministic)

    def log_prob_of(self, observations: object, actions: object, action_mask: object = None) -> Any:
        self.require_policy()
        return super().log_prob_of(observations, actions, action_mask)

    def loss(self, batch: TensorDict) -> Tensor:
        """Return the algorithm's loss with the server's weights."""
        return self._built_server().loss(batch)

    def episode_values(self, episode: TensorDict) -> list[Tensor]:
        if self.private:
            raise UsageError(f"The server gives no values, as it lacks private={self.private}. {ASK_A_CLIENT}")
        return self._built_server().episode_values(episode)

    @property
    def data(self) -> FederatedDataModule:
        """The DataModule of the run in progress."""
        return self.trainer.datamodule

    @property
    def counts(self) -> Tensor:
        """The frames, the updates, and whether it is done, for every client of every process."""
        return self.roster.counts

    # The clients.

    def start_afresh(self) -> None:
        """Begin a new run from rank 0's present weights, or from the algorithm's `initial_weights`."""
        self.roster = Roster()
        self.merge_state = {}
        self.away = {}
        self._built_server().start_afresh()
        if self.server.initial_weights is not None:
            self.client_models = {}
        weights = {name: value.cpu() for name, value in self.server.state_dict().items()}
        self.server.load_state_dict(self.trainer.strategy.broadcast(weights))

    def open_clients(self, data: FederatedDataModule, limits: Limits) -> int | None:
        """Start this process's clients from the server's weights, and from any private parts that they already have.

        Return the updates that all clients together will make, if the Trainer's `max_steps` says so.
        """
        self.roster.admit(len(data.clients), data.left_out)
        self._settle_clients_horizon(data)
        earlier = self.client_models
        self.clients = {}
        self.client_models = {}
        self._parts = {self.server: self._parts_of(self._built_server())}
        merges = self.merge_interval is not None
        fine_tune_frames = self.fine_tune_frames if merges else 0
        options = (fine_tune_frames, self.drop_failed_clients, merges and self.merge_rule.within_rollouts)
        for number, own in data.own.items():
            model = self.client_models[number] = copy_modules(self.server).to(self.device)
            if self.optimizer_choice.optimizer is not None:
                model.use_optimizer(self.optimizer_choice.optimizer)
            self._parts[model] = self._parts_of(model)
            kept = self.away.pop(client_name(number), {}).get("weights", {})
            self._parts[model].take_private(earlier[number].state_dict() if number in earlier else kept)
            model.set_counts(*self.counts[number, :DONE].tolist())
            self.clients[number] = Client(client_name(number), model, own, self.trainer, limits, *options)
            self.merge_rule.check(self.clients[number].optimizer)
        self.count_progress()
        self._warn_of_idle_options()
        updates = limits.max_steps and self._plan_updates(limits.max_steps)
        each = replace(limits, max_steps=updates and math.ceil(updates / len(self.roster.present)))
        for client in self.clients.values():
            client.choose_compiling(each, len(self.clients))
        return updates

    def _settle_clients_horizon(self, data: FederatedDataModule) -> None:
        """Give the server, and so all clients, the defaults that follow from the longest of their step limits."""
        if not self._built_server().awaiting_horizon:
            return
        own = max((each.step_limit or math.inf for each in data.own.values()), default=0)
        longest = max(data.world.gather(own))
        for algorithm in (self.server, self._own_algorithm()):
            algorithm.settle_horizon(None if longest == math.inf else int(longest))

    def choose_compiling(self, limits: Limits, copies: int = 1) -> None:
        """Leave it to each client."""

    def _plan_updates(self, rounds: int) -> int:
        """Tell each client the updates that so many rounds give it, which its schedules follow. Return their sum."""
        own = [client.round_length(self._interval) for client in self.clients.values()]
        updates = rounds * self._clients_per_round * max(x for rank in self.data.world.gather(own) for x in rank)
        for client in self.clients.values():
            client.loop.plan_updates(math.ceil(updates / len(self.roster.present)))
        return updates

    def _warn_of_idle_options(self) -> None:
        if self.data.world.rank > 0:
            return
        if self._clients_per_round == len(self.roster.present):
            self.warn_unused(["participation"], f"here, as it rounds to all {self._clients_per_round} clients")
        if self._clients_per_round == 1 and self.merge_interval is not None:
            self.warn_unused(["client_weights"], "with one client in a round")

    def _catch_up(self, number: int) -> None:
        """Bring a client that has been away to the roster's counts and the latest merge."""
        model = self.clients[number].model
        model.set_counts(*self.counts[number, :DONE].tolist())
        if not model.off_policy:  # The rest of its last rollout is of a policy that is long gone.
            self.clients[number].loop.end_round()
        if self.merge_interval is not None:
            self._parts[model].take_merged(self._parts[self.server], self.merge_rule.shares_targets)

    def count_progress(self) -> None:
        """Tell every process how far each client has come."""
        own = {n: (x.model.frames, x.model.updates, x.done, x.merging) for n, x in self.clients.items()}
        self.roster.update(own, self.data.world)
        self.set_counts(*self.roster.totals)

    def drop_failed(self) -> None:
        """Let every process know of the clients whose envs have failed, and go on without them."""
        own = {number: client.failure for number, client in self.clients.items() if client.failure}
        failures = dict(sorted(pair for rank in self.data.world.gather(own) for pair in rank.items()))
        for number, cause in failures.items():
            self.roster.absent.add(number)
            if not self.roster.present:
                raise RunError(f"No client is left, now that {client_name(number)} has failed with {cause}")
            if (client := self.clients.pop(number, None)) is not None:
                self.away[client.name] = client.leave()
                del self.client_models[number]
            if self.data.world.rank == 0:
                warnings.warn(f"{client_name(number)} is dropped from the run. It failed with {cause}", stacklevel=1)
        if failures:
            self.count_progress()

    def frames_per_client(self) -> int:
        """Return the mean frames of the clients that take part."""
        return self.roster.clock[0]

    def all_done(self) -> bool:
        """Whether every client has reached the end of its run."""
        return self.roster.all_done

    # Saving the run.

    def server_state(self) -> State:
        """Return all of the run that is not a client's own."""
        rule = self.merge_rule.describe()["class_path"]
        return self.roster.state_dict() | {"merge_rule": rule, "merge_state": dict(self.merge_state)}

    def server_checkpoint(self) -> State:
        """Return the server's weights and settings, with no run."""
        return small_checkpoint(self, self.data)

    def client_states(self) -> dict[str, State]:
        """Return the private state of this process's clients by name, also of those that are away."""
        return self.away | {client.name: client.state_dict() for client in self.clients.values()}

    def restore_clients(self, read: Callable[[str], State | None], resuming: bool) -> tuple[list[str], list[str]]:
        """Undo `client_states`. Return the names whose state was found, and of the clients that have lost theirs."""
        taken: list[str] = []
        lost: list[str] = []
        was_unmerged = not self.roster.merges and self.merge_interval is not None
        for number in self.data.dealt:
            name = client_name(number)
            client = self.clients.get(number)
            state = read(name)
            if state is None:
                had_state = self.merge_interval is None or not self.roster.is_new(number)
                if client is not None and had_state:
                    lost.append(name)
                continue
            taken.append(name)
            if client is None:
                self.away[name] = copy.deepcopy(state)  # The next save removes its file.
                continue
            if resuming:
                client.check_resumable(state)
            client.load_state_dict(state)
            if number in self.roster.arrivals or was_unmerged:
                self._catch_up(number)
        self.count_progress()
        return taken, lost

    # A round.

    @property
    def _interval(self) -> int:
        return self.merge_interval or UNMERGED_ROUND

    @property
    def _clients_per_round(self) -> int:
        return max(1, round(self.participation * len(self.roster.present)))

    def train_clients(self) -> TensorDict:
        """Choose the round's clients, as every process does alike, and train those that are here."""
        rng = np.random.default_rng(derive_seed(self.data.run_seed, "participants", self.updates))
        chosen = self.roster.choose(self._clients_per_round, rng)
        merges = self.merge_interval is not None and not self.roster.fine_tuning

        def train() -> None:
            for number in chosen:
                if (client := self.clients.get(number)) is None:
                    continue
                if merges:
                    with torch.no_grad():
                        self.merge_rule.hand_out(self._parts[client.model].merged, client.optimizer, self.merge_state)
                client.train(self._interval)

        on_every_rank(self.data.world, train)
        self.count_progress()
        if self.drop_failed_clients:
            self.drop_failed()
        chosen = [number for number in chosen if number not in self.roster.absent]
        return TensorDict({"chosen": torch.tensor(chosen), "merges": torch.tensor(merges and bool(chosen))})

    def training_step(self, batch: TensorDict) -> None:  # type: ignore[override]
        if batch["merges"]:
            self.merge(batch["chosen"].tolist())
        elif self.merge_interval is None and self.clients:
            self._parts[self.server].stand_in(self._parts[next(iter(self.clients.values())).model])
        internals.count_updates(self.trainer, 1)

    @torch.no_grad()
    def merge(self, chosen: Sequence[int]) -> None:
        """Give the server and all clients what the merge rule makes of the chosen clients' shared parameters."""
        server = self._parts[self.server]
        world = self.data.world
        own = {number: self._parts[self.clients[number].model] for number in chosen if number in self.clients}
        weights = self.client_weights or [1.0] * len(self.counts)
        total = sum(weights[number] for number in chosen)
        shares = {number: weights[number] / total for number in chosen}
        tensors = server.merged
        optimizers = {number: self.clients[number].optimizer for number in own}
        contributions = Contributions(shares, {n: parts.merged for n, parts in own.items()}, optimizers, tensors, world)
        before = parameters_to_vector(tensors)
        after = self.merge_rule.merge(before, contributions, self.merge_state)
        if not isinstance(after, Tensor) or after.shape != before.shape:
            name = type(self.merge_rule).__name__
            raise UsageError(f"{name}.merge must return a vector of {len(before)} parameters, as it is given.")
        for tensor, values in zip(tensors, after.split([x.numel() for x in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))
        for pooled, *each in zip(server.statistics, *(parts.statistics for parts in own.values()), strict=True):
            pool_statistics(pooled, each, world)
        if isinstance(self.server, OffPolicyAlgorithm) and not self.average_targets:
            self.server.move_targets(self._target_share(self.server))
        for client in self.clients.values():
            self._parts[client.model].take_merged(server, self.merge_rule.shares_targets)
        self.roster.merges += 1

    def _target_share(self, server: OffPolicyAlgorithm) -> float:
        """Return how far the server's targets move: as far as a client's do in a round, if they are shared."""
        if not self.merge_rule.shares_targets:
            return 1.0  # For a run or a client that starts from the server's weights.
        first = self.roster.merges * self._interval + 1
        return 1 - math.prod(1 - server.target_share(update) for update in range(first, first + self._interval))

    # Evaluation.

    @property
    def personal(self) -> bool:
        """Whether the clients may end with other weights than the server's."""
        return self.merge_interval is None or bool(self.private or self.fine_tune_frames)

    @property
    def players(self) -> dict[int, Algorithm]:
        """The models of this process's clients by number, where those play and not the server's."""
        return self.client_models if self.personal else {}

    def score(self, data: FederatedDataModule) -> dict[str, float]:  # type: ignore[override]
        """Play on every client's env and on the held-out ones, and return the metrics that are logged under "eval/"."""
        self._built_server()
        numbers = [number for number in data.own if client_name(number) not in self.away]
        own_policies = self.personal and not data.world.total(any(number not in self.players for number in numbers))
        if not own_policies:
            self.require_policy()
        scores = self._score_clients(data, numbers, own_policies)
        metrics = summarize_clients(data, scores) | {"own_policies": float(own_policies)}
        if not data.held_out:
            return metrics
        serverless = own_policies and (self.merge_interval is None or not self.shares_policy)
        if serverless:
            visitors = [self.players[number] for number in scores]
        else:
            visitors = [self.server] if data.world.rank == 0 else []
        return metrics | score_held_out(data, visitors) | {"held_out_own_policies": float(serverless)}

    def _score_clients(
        self, data: FederatedDataModule, numbers: list[int], own_policies: bool
    ) -> dict[int, dict[str, float]]:
        may_drop = self.drop_failed_clients and self._in_trainer and self.trainer.state.fn == "fit"
        scores = {}
        for number in numbers:
            with self.clients[number].noting_failure() if may_drop else nullcontext():
                player = on_device(self.players[number], self.device) if own_policies else self.server
                scores[number] = player.score(data.clients[number])
        if may_drop:
            self.drop_failed()
        return scores

    def predict_step(self, batch: int) -> dict[str, Any]:
        self._take_initial_weights()
        if (player := self.players.get(self.data.client_of(batch))) is None:
            self.require_policy()
        return self.data.play_episode(self if player is None else on_device(player, self.device), batch)

    # The Trainer's hooks.

    def run_callbacks(self, trainer: L.Trainer) -> list[RunCallback]:
        # Lightning refuses the Trainer's clipping and accumulation if it sees manual optimisation before `setup`. The
        # clients apply both.
        self.automatic_optimization = True
        kinds = (Setup, ClientStates, RunFiles, Epochs, ClientLogging, ClientTimeouts, ClientFiles, GraphChecks)
        return [kind(trainer, self) for kind in (*kinds, ClientDiagnosis)]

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

    def accept_checkpoint(self, checkpoint: State) -> None:
        section = checkpoint[SECTION]
        fitting = self.trainer.state.fn == "fit"
        if fitting:
            self.data.check_order(section["data"])
        super().accept_checkpoint(checkpoint)
        self.client_models = {}
        self.away = {}
        if not fitting and self.personal:
            self.client_models = load_client_models(self.server, self.data, Location(self.trainer.ckpt_path or ""))
        elif fitting and section["run"]:
            saved = section["model"]["init_args"]
            inner = section | {"model": saved["algorithm"]}
            check_same_model(self.server, inner, checkpoint["state_dict"])
            self.roster = Roster(section["run"])
            same_rule = section["run"]["merge_rule"] == self.merge_rule.describe()["class_path"]
            state = section["run"]["merge_state"] if same_rule else {}
            self.merge_state = {name: value.to(self.trainer.strategy.root_device) for name, value in state.items()}


def _check_algorithm(algorithm: object) -> None:
    if isinstance(algorithm, type):
        raise UsageError(f"algorithm must be an object, not a class: Federated({algorithm.__name__}()).")
    if not isinstance(algorithm, Algorithm) or algorithm.multi_agent or algorithm.data_module != "RolloutDataModule":
        raise UsageError(
            f"Federated needs a single-agent algorithm that learns in an env, not {type(algorithm).__name__}. "
            "Use PPO, REINFORCE, DDPG, TD3, SAC or DQN."
        )
    if algorithm.cost_limit is not None:
        raise UsageError("A federation's clients share one policy, and cannot each keep a cost_limit. Leave it out.")
