"""`compile="auto"`: what it chooses, what it says, and that a resume keeps it."""

import inspect
import logging
from functools import partial

import lightning as L
import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint, ModelPruning

import lightning_rl as lrl
from lightning_rl.checkpoints.format import SECTION, read_checkpoint
from lightning_rl.compile.parts import PARTS
from lightning_rl.training import automatic, hooks
from tests import runs, toys
from tests.later_release import library_classes


class ChosenError(Exception):
    pass


class StopAtOnce(L.Callback):
    def on_train_start(self, trainer, pl_module):
        raise ChosenError


@pytest.fixture
def said(caplog, monkeypatch):
    """Return a function that gives the lines about compiling since its last call."""
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    caplog.set_level(logging.INFO, "lightning.pytorch")

    def lines():
        found = [line for line in caplog.messages if 'compile="auto"' in line or "eagerly" in line]
        caplog.clear()
        return found

    return lines


def start(model, data, callbacks=(), **arguments):
    with pytest.raises(ChosenError):
        toys.trainer(callbacks=[*callbacks, StopAtOnce()], **arguments).fit(model, data)
    return model.compiled_parts.in_use


def frames(total, env=toys.Aim, **arguments):
    return lrl.RolloutDataModule(env, total_frames=total, seed=0, **arguments)


def log():
    rng = np.random.default_rng(0)
    steps = {"observations": rng.normal(size=(60, 3)), "actions": rng.uniform(-1, 1, (60, 1))}
    return lrl.TrajectoryDataModule(steps | {"rewards": rng.normal(size=60), "terminals": np.arange(60) % 10 == 9})


LONG = partial(frames, 100_000)
CASES = {
    "short": (lrl.SAC, partial(frames, 5000), {}, "eager, because its 4,000 updates are too few"),
    "long": (lrl.SAC, LONG, {}, "compiled, because its 95,000 updates repay"),
    "long dqn": (lrl.DQN, partial(frames, 200_000, toys.Match), {}, "compiled, because its 47,500 updates repay"),
    "long ppo": (lrl.PPO, partial(frames, 204_800), {}, "compiled, because its 32,000 updates repay"),
    "few steps": (lrl.SAC, LONG, {"max_steps": 50}, "eager, because its 50 updates"),
    "few epochs": (lrl.SAC, LONG, {"max_epochs": 2}, "eager, because its 5,000 updates"),
    "few batches": (lrl.SAC, LONG, {"max_epochs": 10, "limit_train_batches": 3}, "eager, because its 30 updates"),
    "little time": (lrl.SAC, LONG, {"max_time": {"seconds": 5}}, "eager, because max_time"),
    "only steps": (lrl.SAC, partial(frames, None), {"max_steps": 30_000}, "compiled, because its 30,000 updates"),
    "anomalies": (lrl.SAC, LONG, {"detect_anomaly": True}, "eager, because detect_anomaly"),
    "episodes": (lrl.REINFORCE, LONG, {}, "eager, because batches of whole episodes"),
    "small clone": (lrl.BC, log, {"max_steps": 3000}, "eager, because its 3,000 updates"),
    "transformer": (lrl.DecisionTransformer, log, {"max_steps": 3000}, "compiled, because its 3,000 updates"),
    "deep": (partial(lrl.SAC, lrl.MLP([2] * 80)), LONG, {}, "eager, because its 175 tensors of weights"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_compiles_a_run_that_repays_the_build_and_says_so_in_one_line(name, said):
    algorithm, data, arguments, expected = CASES[name]
    parts = start(algorithm(), data(), **arguments)
    (line,) = said()
    assert f"the run is {expected}" in line
    assert parts == (set(PARTS) if expected.startswith("compiled") else set())


@pytest.mark.parametrize("compile", [True, False])
def test_true_and_false_are_obeyed_in_silence(compile, said):
    assert bool(start(lrl.SAC(compile=compile), frames(2000 if compile else 100_000))) == compile
    assert said() == []


@pytest.mark.parametrize("value", ["yes", 1, None])
def test_another_value_is_refused(value):
    with pytest.raises(lrl.UsageError, match="compile must be True, False or 'auto'"):
        lrl.PPO(compile=value)


class Declared(runs.Watch):
    compile_safe = True


class Hooked(lrl.SAC):
    def after_update(self):
        super().after_update()


def test_a_hook_that_could_tell_keeps_it_eager_and_is_named(said):
    assert not start(lrl.SAC(), LONG(), [runs.Watch()])
    assert "eager, because Watch.on_train_batch_start may change" in said()[0]
    assert not start(Hooked(), LONG())
    assert "Hooked.after_update" in said()[0]
    at_epochs = LambdaCallback(on_train_epoch_end=print)
    assert start(lrl.SAC(), LONG(), [Declared(), at_epochs, LearningRateMonitor()], logger=runs.ListLogger())


def test_a_federations_clients_share_the_build(said):
    for clients, expected in ((1, "eager"), (6, "compiled")):
        start(lrl.Federated(lrl.SAC()), lrl.FederatedDataModule(toys.Aim, [{}] * clients, total_frames=5000, seed=0))
        (line,) = said()
        assert f"{expected}, because its {clients * 4000:,} updates" in line


@pytest.mark.slow
def test_a_short_run_that_is_made_long_stays_eager_unless_it_is_told(said):
    runs.fit(runs.replaying(), root="run")
    said()
    for compile in ("auto", True):
        model = runs.replaying(compile=compile)
        with pytest.raises(ChosenError):
            runs.fit(model, runs.data(total_frames=10**6, frames_per_epoch=10**5), runs.LAST, callbacks=[StopAtOnce()])
        assert bool(model.compiled_parts.in_use) == (compile is True)
    (line,) = said()
    assert "eager, because it was so before it was resumed" in line


@pytest.mark.slow
def test_a_compiled_run_stays_compiled_however_little_is_left(traced_only, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(automatic, "SAVED_BY_UPDATE", 100.0)
        whole = runs.fit(runs.replaying()).model
        runs.fit(runs.replaying(), root="run", max_epochs=2)
    resumed = runs.fit(runs.replaying(), ckpt_path=runs.LAST).model
    assert resumed.compiled_parts.in_use == set(PARTS)
    assert toys.same_weights(resumed, whole)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:compile=True")
def test_what_it_had_to_give_up_is_said_without_a_warning_and_is_saved(traced_only, monkeypatch, said):
    monkeypatch.setattr(automatic, "SAVED_BY_UPDATE", 100.0)
    pruning = ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False)
    runs.fit(runs.replaying(), root="run", callbacks=[pruning, ModelCheckpoint("saved", "end")])
    _, later = said()
    assert "The run goes on eagerly, because its work changes Linear.weight" in later
    assert read_checkpoint("saved/end.ckpt")[SECTION]["run"]["compiled"] == ["storing"]


ALGORITHMS = [cls for cls in library_classes() if issubclass(cls, lrl.Algorithm) and not inspect.isabstract(cls)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_algorithm_of_ours_has_a_hook_that_keeps_it_eager(algorithm):
    assert not hooks.unsafe([algorithm.__new__(algorithm)], (*hooks.UPDATE_HOOKS, *hooks.ROLLOUT_HOOKS))
