"""Starting a run, and saving and restoring all of it that Lightning does not."""

import warnings
from collections.abc import Mapping
from typing import cast

import lightning as L
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_rl import internals
from lightning_rl.checkpoints import resume
from lightning_rl.checkpoints.format import SECTION
from lightning_rl.checkpoints.io import RunIO
from lightning_rl.checkpoints.models import TrainedModel
from lightning_rl.checkpoints.saving import read_part, saved_parts
from lightning_rl.data.base import limits_of
from lightning_rl.data.learner import Run
from lightning_rl.data.scoring import scoring_of
from lightning_rl.distributed import World
from lightning_rl.files import Location
from lightning_rl.seeding import global_state, restore_globals
from lightning_rl.state import State
from lightning_rl.training.callback import Model, RunCallback, find_callback


class RunState(RunCallback):
    """Starts the loop: afresh, from a checkpoint, or from where this Trainer's last `fit` ended.

    Attributes:
        unused_save: The token of the save that the run was resumed from, if it could not take in all of its parts.
    """

    def __init__(self, trainer: L.Trainer, model: Model) -> None:
        super().__init__(trainer, model)
        self._started = False
        self._checkpoint: State | None = None
        self._random_state: State | None = None
        self._trained: list[str] = []  # Named at the start, as pruning renames weights.
        self._scoring: State = {}  # Also taken at the start, as a fixed agent's file may be replaced.
        self.unused_save: str | None = None
        earlier = find_callback(trainer, RunState)
        self._earlier = earlier if earlier and earlier._started and earlier.model is model else None
        self._earlier_optimizers = list(trainer.optimizers) if self._earlier else []
        if isinstance(io := trainer.strategy.checkpoint_io, RunIO):
            io.run = self

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self.fitting:
            self.model.take_over_attributes()
            self.data.take_over_attributes()

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        if not self.fitting:
            return
        resume.check_whole_run(checkpoint, trainer.ckpt_path)
        section = checkpoint[SECTION]
        self._earlier = None
        if section["run"] is None:  # From before the run started, which is where the Tuner goes back to.
            self.data.drop_stream()
            return
        resume.forget_foreign_paths(checkpoint)
        self.data.take_seed(section["run"]["seed"])
        self._load_attributes(section["attributes"])
        checkpoint.pop("loops", None)
        internals.resume_at_epoch_start(trainer, section["epochs"], checkpoint["global_step"])
        self._checkpoint = checkpoint

    def _load_attributes(self, ranks: list[State]) -> None:
        """Give the data the values from `set_attr` that this rank had. A new rank gets those of the first."""
        saved = ranks[self.data.world.rank if self.data.world.rank < len(ranks) else 0]
        for name, control in self.data.env_controls().items():
            control.load_state_dict(saved.get(name, {}))

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module = cast(TrainedModel, pl_module)
        checkpoint = self._checkpoint
        earlier = self._earlier
        self._checkpoint = self._earlier = None
        self._trained = resume.trained_weights(module, trainer.optimizers)
        if checkpoint is not None:
            self._open()
            resume.keep_new_settings(module, trainer.optimizers, checkpoint)
            self._restore(checkpoint[SECTION])
        elif trainer.global_step == 0:
            self._start_afresh()
        elif earlier is None:
            self._open()
        else:
            self._go_on_from(earlier)
        self._earlier_optimizers = []
        if self.model.loop.done:
            rank_zero_info(
                f"The run is complete at {self.stream.position} {self.stream.unit}. Raise its total to go on."
            )
            trainer.should_stop = True

    def _open(self) -> None:
        self.model.start(self.data, limits_of(self.trainer))
        self.model.choose_compiling(limits_of(self.trainer))
        self._started = True
        self._scoring = scoring_of(self.data)

    def _start_afresh(self) -> None:
        if self.model.updates:
            rank_zero_info(
                "The model has been trained, and this is a new run from its present weights. To go on with its counts, "
                "optimiser and replay, call fit on the same Trainer again, or pass ckpt_path."
            )
        self.model.start_afresh()
        self._open()

    def _go_on_from(self, earlier: "RunState") -> None:
        if changed := resume.changed_data(self.data, earlier.data.identity()):
            rank_zero_warn(
                f"The data differs from the last fit's in {', '.join(changed)}. The weights and the counts go on, "
                "but the optimiser, the episodes and any replay start afresh."
            )
            self._open()
            return
        section = earlier._section()
        parts = earlier.parts()
        before = earlier.data.env_controls()
        for name, control in self.data.env_controls().items():
            for attribute, values in (before[name].values if name in before else {}).items():
                control.values.setdefault(attribute, values)
        self.data.take_seed(section["run"]["seed"])
        self._open()
        resume.take_over_state(self.trainer.optimizers, self._earlier_optimizers)
        self._restore(section, parts or {})

    def _restore(self, section: State, parts: Mapping[str, State] | None = None) -> None:
        """Go on from a checkpoint's section, and from `parts` if they are not in files beside it."""
        model = self.model
        world = self.data.world
        model.load_counters(section["counters"])
        if parts is None:
            found = self._load_replay(section)
        else:
            found = bool(parts)
            model.load_replay_state(list(parts.values()), World())
        lost = bool(world.total(not found and model.replay_state() is not None))
        self._random_state = restore_rank(model, section["run"], lost)

    def _load_replay(self, section: State) -> bool:
        """Load this rank's replay from the files beside the checkpoint, and return whether there was any."""
        world = self.data.world
        saved_ranks = len(section["run"]["ranks"])
        files = saved_parts(section, self.trainer.ckpt_path or "")
        same_ranks = saved_ranks == world.size
        owners = [f"rank{rank}" for rank in ([world.rank] if same_ranks else range(saved_ranks))]
        states = {owner: read_part(files, owner) for owner in owners}
        found = [state for state in states.values() if state is not None]
        whole = self.model.load_replay_state(found, World() if same_ranks else world)
        unread = any(states.get(file.owner, {}) is None for file in files)
        self._keep_save(section, unread or not whole)
        return bool(found)

    def _keep_save(self, section: State, partly_unused: bool) -> None:
        """See that the next save removes no experience that this run has not taken in. Every rank calls this."""
        if self.data.world.total(partly_unused):
            self.unused_save = section["replay"]
            rank_zero_info(
                f"The run cannot take in all the experience that was saved with {self.trainer.ckpt_path}. Before that "
                f"file is replaced, it is kept with its experience as kept-{self.unused_save}.ckpt."
            )

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._random_state is not None:
            restore_globals(self._random_state)
            self._random_state = None

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._random_state = global_state()  # For a save, or another `fit`, that comes later.
        self.model.forget_assignments()
        self.data.forget_assignments()

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: State) -> None:
        section = checkpoint.setdefault(SECTION, {})
        if not self._started:
            section["run"] = None
        elif pl_module is self.model:
            section |= self._section() | {"epochs": internals.epochs_done(trainer), "step": self.stream.step}
            attributes = {name: control.state_dict() for name, control in self.data.env_controls().items()}
            section |= {
                "attributes": self.data.world.gather(attributes),
                "optimizers": resume.kinds_of(trainer.optimizers),
                "trained": self._trained,
                "scoring": self._scoring,
                "chosen": self.model.optimizer_choice.describe(),
            }

    def _section(self) -> State:
        return {"run": gather_ranks(self.model, self._random_state), "counters": self.model.counters()}

    def parts(self) -> Mapping[str, State] | None:
        """Return this rank's state that goes into files beside a checkpoint, by the name of its owner."""
        replay = self.model.replay_state()
        return None if replay is None else {f"rank{self.data.world.rank}": replay}

    def after_save(self, path: Location) -> None:
        """Write whatever else goes with a checkpoint. Every rank calls this."""


def gather_ranks(model: Model, random_state: State | None) -> State:
    """Return what each rank needs to go on exactly. Every rank calls this.

    Args:
        random_state: That of the global generators, if it is not the present one.
    """
    run = model.loop.run
    own = model.rank_state() | {"random": random_state or global_state()}
    compiled = sorted(model.compiled_parts.in_use)
    return {"seed": run.seed, "num_envs": run.num_envs, "compiled": compiled, "ranks": run.world.gather(own)}


def restore_rank(model: Model, saved: State, replay_lost: bool = False) -> State | None:
    """Undo `gather_ranks` if the run is laid out as it was, and return the state for the global generators."""
    run = model.loop.run
    model.keep_compiling(saved["compiled"])
    if not _laid_out_alike(run, saved):
        model.loop.stream.load_shared_state(saved["ranks"][0]["stream"])
        return None
    own = saved["ranks"][run.world.rank]
    if replay_lost:  # The rest of a round in progress has nothing to sample from.
        own = own | {"stream": {key: value for key, value in own["stream"].items() if key != "round"}}
    model.load_rank_state(own)
    return own["random"]


def _laid_out_alike(run: Run, saved: State) -> bool:
    then = (len(saved["ranks"]), saved["num_envs"], saved["seed"])
    now = (run.world.size, run.num_envs, run.seed)
    if then != now and run.world.rank == 0:
        warnings.warn(
            f"The run had (devices, num_envs, seed) = {then} and now has {now}. Weights, optimiser, normalisers and "
            "schedules go on exactly. Episodes and random streams start afresh, and a rollout in progress is dropped.",
            stacklevel=1,
        )
    return then == now
