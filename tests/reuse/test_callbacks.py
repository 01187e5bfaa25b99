"""Lightning's stock callbacks have their usual effect on an on-policy, a replay and an offline algorithm."""

import copy
import itertools
import logging
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.testing import assert_close

import lightning_rl as lrl
from tests import runs, toys
from tests.cases import AIM, offline
from tests.runs import LAST, At, CrashError, ListLogger, Watch, crash


class Run:
    """A tiny run of three epochs."""

    def __init__(self, kind):
        self.kind = kind
        self.updates = {"on-policy": 36, "replay": 28, "offline": 15}[kind]
        self.ends = [5, 10, 15] if kind == "offline" else [24, 48, 72]

    def parts(self):
        if self.kind == "offline":
            return lrl.BC(lrl.MLP([8]), batch_size=4, lr=0.01), *offline(AIM, 0, 1)
        return (runs.ppo if self.kind == "on-policy" else runs.replaying)(lr=0.01), runs.data(), {}

    def fit(self, *callbacks, **arguments):
        self.model, module, limits = self.parts()
        self.trainer = runs.fit(self.model, module, callbacks=list(callbacks), **limits | arguments)
        assert all(each in self.trainer.callbacks for each in callbacks)
        return self.model


@pytest.fixture(params=["on-policy", "replay", "offline"])
def run(request):
    return Run(request.param)


def head(model):
    return model.actors[0].tower.head.weight.detach().clone()


class AfterEach(L.Callback):
    def __init__(self):
        self.heads = []

    def on_train_batch_end(self, trainer, model, *_):
        self.heads.append(head(model))


def test_every_stock_callback_is_tested_or_makes_no_sense_here():
    bases = {"Callback", "Checkpoint", "ProgressBar", "BaseFinetuning"}
    # A batch's size changes what is learned, the loss jumps at every rollout, and no model has a `backbone`.
    senseless = {"BatchSizeFinder", "SpikeDetection", "BackboneFinetuning"}
    source = Path(__file__).read_text()
    assert [name for name in set(stock.__all__) - bases - senseless if f"stock.{name}" not in source] == []


def test_early_stopping(run):
    model = run.fit(stock.EarlyStopping("eval/return", mode="max", stopping_threshold=-1e9))
    assert (model.frames or model.updates) == run.ends[0]


@pytest.mark.parametrize("arguments", [{}, {"val_check_interval": 2}])
@pytest.mark.parametrize("make", [runs.ppo, runs.replaying])
def test_early_stopping_on_the_training_return_before_any_episode_has_ended(make, arguments):
    model, logger = make(), ListLogger()
    stop = stock.EarlyStopping("train/return", mode="max", stopping_threshold=21)
    module = runs.data(toys.Counting, env_kwargs={"length": 99}, eval_max_episode_steps=2)
    runs.fit(model, module, callbacks=[stop], logger=logger, **arguments)
    assert stop.best_score < 21 and model.frames == 48 and logger.curve("train/return") == {}


def test_model_checkpoint_of_weights_alone(run):
    theirs = stock.ModelCheckpoint(save_weights_only=True, save_last=True)
    model = run.fit(theirs, root="run")
    for path in (theirs.best_model_path, theirs.last_model_path):
        assert "optimizer_states" not in torch.load(path) and toys.same_weights(lrl.load_model(path), model)
    assert "optimizer_states" in torch.load(LAST)


def test_on_exception_checkpoint(run):
    with pytest.raises(CrashError):
        run.fit(stock.OnExceptionCheckpoint("saved"), At(1, 1, crash), root="run")
    assert toys.same_weights(lrl.load_model("saved/on_exception.ckpt"), run.model)


def test_learning_rate_monitor(run):
    logger, watch = ListLogger(), Watch(lambda trainer, model, _: model.frames or model.updates)
    run.fit(stock.LearningRateMonitor("step"), watch, logger=logger, log_every_n_steps=5)
    steps = [step for step, metrics in logger.rows if any(name.startswith("lr-AdamW") for name in metrics)]
    assert steps == watch.seen[4::5]


def test_device_stats_monitor(run):
    logger, watch = ListLogger(), Watch(lambda trainer, model, _: model.frames or model.updates)
    run.fit(stock.DeviceStatsMonitor(cpu_stats=True), watch, logger=logger, log_every_n_steps=5)
    name = "DeviceStatsMonitor.on_train_batch_start/cpu_percent"
    assert [step for step, metrics in logger.rows if name in metrics] == watch.seen[4::5]


def test_throughput_monitor(run):
    logger = ListLogger()
    monitor = stock.ThroughputMonitor(len, window_size=2)
    run.fit(monitor, logger=logger, log_every_n_steps=5)
    assert [x["train/samples"] for _, x in logger.rows if "train/samples" in x][:2] == [20, 40]


def test_weight_averaging(run):
    after = AfterEach()
    model = run.fit(after, stock.WeightAveraging(), root="run")
    assert_close(head(model), torch.stack(after.heads).mean(0))
    loaded = lrl.load_model(LAST)
    assert torch.equal(head(loaded), head(model)) and loaded.updates == run.updates


@pytest.mark.slow
def test_ema_weight_averaging_resumes_exactly(run):
    after = AfterEach()
    whole = run.fit(after, stock.EMAWeightAveraging(decay=0.75))
    assert_close(head(whole), [*itertools.accumulate(after.heads, lambda mean, x: mean.lerp(x, 0.25))][-1])
    with pytest.raises(CrashError):
        run.fit(stock.EMAWeightAveraging(decay=0.75), At(1, 1, crash), root="run")
    assert toys.same_weights(run.fit(stock.EMAWeightAveraging(decay=0.75), ckpt_path=LAST), whole)


def test_stochastic_weight_averaging(run):
    heads = []
    note = stock.LambdaCallback(on_train_epoch_start=lambda _, model: heads.append(head(model)))
    model = run.fit(note, stock.StochasticWeightAveraging(1e-3, swa_epoch_start=0.7))
    assert len(heads) == 3
    assert_close(head(model), (heads[1] + heads[2]) / 2)


def test_gradient_accumulation_scheduler(run):
    watch = Watch(lambda trainer, model, _: (trainer.current_epoch, model.updates))
    model = run.fit(stock.GradientAccumulationScheduler({1: 2}), watch)
    second = [updates for epoch, updates in watch.seen if epoch == 1]
    assert second[::2] == second[1::2] and model.updates == run.trainer.global_step
    assert model.updates == {"on-policy": 24, "replay": 16, "offline": 15}[run.kind]


class ThawLater(stock.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.actors[0].tower.head)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.actors[0].tower.head, optimizer, lr=0.005)
        if epoch > 1:  # On a resume Lightning restores the groups, but not which weights are frozen.
            self.make_trainable(model.actors[0].tower.head)


def test_finetuning_and_its_resume(run):
    watch = Watch(lambda trainer, model, _: (trainer.current_epoch, head(model).sum().item()))
    whole = run.fit(ThawLater(), watch)
    counts = [len({total for epoch, total in watch.seen if epoch == number}) for number in range(2)]
    assert counts[0] == 1 < counts[1]
    with pytest.raises(CrashError):
        run.fit(ThawLater(), At(2, 1, crash), root="run")
    assert toys.same_weights(run.fit(ThawLater(), ckpt_path=LAST), whole)


def test_model_pruning(run):
    model = run.fit(stock.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"]))
    weights = torch.cat([x.weight.flatten() for x in model.modules() if isinstance(x, nn.Linear)])
    assert (weights == 0).float().mean() == pytest.approx(1 - 0.8**3, abs=0.03)


def test_learning_rate_finder(run):
    finder, watch = (
        stock.LearningRateFinder(1e-4, 1e-1, 14, early_stop_threshold=None),
        Watch(lambda _, x, __: x.updates),
    )
    model = run.fit(finder, watch, root="run")
    assert model.lr == finder.optimal_lr.suggestion() == lrl.load_model(LAST).lr != 0.01
    assert watch.seen == list(range(run.updates))


def test_timer(run):
    assert run.fit(stock.Timer(timedelta(0))).updates <= 1


@pytest.mark.parametrize("kind", [stock.ModelSummary, stock.RichModelSummary])
def test_model_summary(run, kind, capsys, caplog):
    caplog.set_level("INFO", "lightning.pytorch.callbacks.model_summary")
    logger = logging.getLogger("lightning.pytorch.callbacks.model_summary")
    logger.addHandler(caplog.handler)
    run.fit(kind(), enable_model_summary=True)
    logger.removeHandler(caplog.handler)
    assert "actors" in capsys.readouterr().out + caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [stock.TQDMProgressBar, stock.RichProgressBar, lrl.RunProgressBar])
def test_progress_bars_show_the_runs_metrics_and_the_users(run, kind, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    bar = kind()
    own = stock.LambdaCallback(on_train_batch_end=lambda _, model, *__: model.log("mine", 1.5, prog_bar=True))
    run.fit(own, bar, enable_progress_bar=True)
    shown = "".join(capsys.readouterr())
    assert run.trainer.progress_bar_callback is bar and "mine" in shown and "eval" in shown
    assert "2147483647" not in shown and ("updates" if run.kind == "offline" else "frames") in shown


def test_prediction_writer(run):
    class Writer(stock.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, episode, *_):
            lengths.append(len(episode["rewards"]))

    lengths = []
    model, module, _ = run.parts()
    toys.trainer(callbacks=[Writer()]).predict(model, module)
    assert lengths == [7, 7]


def test_a_callback_can_copy_the_model_during_a_run(run):
    watch = Watch(lambda trainer, model, _: copy.deepcopy(model) if trainer.global_step == 3 else None)
    model = run.fit(watch)
    assert watch.seen[3].updates == 3 and not toys.same_weights(watch.seen[3].actors, model.actors)
