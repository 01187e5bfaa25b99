"""The loop as a Lightning user expects it."""

import csv
import math
import os
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import lightning_rl as lrl
from lightning_rl.results.runs import read_scalars
from lightning_rl.training.metrics import MetricMeans
from tests import toys
from tests.processes import in_child, on_ranks
from tests.runs import BEST, LAST, At, ListLogger, Watch, data, fit, ppo, replaying

TINY_KL = {"target_kl": 1e-12, "lr": 0.01, "update_epochs": 50}


def test_each_rollout_is_collected_with_the_latest_weights():
    class Noting(lrl.PPO):
        def before_rollout(self):
            updates_before.append(self.updates)

    updates_before = []
    fit(Noting(**ppo().arguments))
    assert updates_before == list(range(0, 36, 4))


def test_a_kl_stop_still_validates_and_saves():
    model, watch = ppo(**TINY_KL), Watch()
    fit(model, root="run", callbacks=[watch])
    assert model.updates == 9 * 2  # The first minibatch of a rollout has a KL of 0.
    assert watch.evaluated == [24, 48, 72] and lrl.load_model(LAST).frames == 72 and BEST.exists()


def test_a_kl_stop_under_accumulation_resumes_exactly():
    def train(**arguments):
        model = ppo(**TINY_KL | {"target_kl": 2e-3})
        fit(model, accumulate_grad_batches=2, **arguments)
        return model

    class StopAfterEachUpdate(L.Callback):
        def on_before_optimizer_step(self, trainer, *args):
            if trainer.global_step < 6:
                At(0, 0).action()

    for leg in range(6):
        with pytest.raises(SystemExit):
            train(root="run", ckpt_path=LAST if leg else None, callbacks=[StopAfterEachUpdate()])
    assert toys.same_weights(train(root="run", ckpt_path=LAST), train())


def stop_on_kl_and_play_unequal_episodes():
    length, results = (5, 500)[int(os.environ["LOCAL_RANK"])], []
    small = {"actor": lrl.MLP([8])}
    for model in (ppo(**TINY_KL), replaying(), lrl.REINFORCE(**small)):
        watch, module = Watch(), data(env_kwargs={"length": length}, total_frames=96, frames_per_epoch=48)
        fitter = fit(model, module, devices=2, root=type(model).__name__, callbacks=[watch])
        saved = lrl.load_model(fitter.checkpoint_callback.last_model_path)
        results.append((model.updates, watch.evaluated, toys.same_weights(saved, model)))
    return results


@pytest.mark.slow
def test_two_ranks_stop_on_kl_together_and_unequal_episodes_do_not_hang():
    statuses, results = on_ranks(stop_on_kl_and_play_unequal_episodes)
    assert statuses == [0, 0]
    assert results == [[(6 * 2, [48, 96], True), (20, [48, 96], True), (1, [2 * 5 + 2 * 500], True)]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "trainer_limits", "frames", "updates", "evaluated"),
    [
        ({"total_frames": 50}, {}, 56, 28, [24, 48, 56]),
        ({}, {"max_steps": 14}, 32, 14, [24, 32]),
        ({}, {"max_epochs": 2}, 48, 24, [24, 48]),
        ({"total_frames": None}, {"max_steps": 14}, 32, 14, [24, 32]),
        ({"total_frames": None}, {"max_epochs": 2}, 48, 24, [24, 48]),
        ({}, {"check_val_every_n_epoch": 2}, 72, 36, [48, 72]),
        ({}, {"check_val_every_n_epoch": 9, "max_steps": 14}, 32, 14, [32]),
        ({}, {"check_val_every_n_epoch": 9, "max_epochs": 2}, 48, 24, [48]),
        ({}, {"min_epochs": 9, "min_steps": 999}, 72, 36, [24, 48, 72]),
        ({"frames_per_epoch": 72}, {"val_check_interval": 16}, 72, 36, [32, 64, 72]),
        ({"frames_per_epoch": 72}, {"limit_train_batches": 16}, 72, 36, [32, 64, 72]),
    ],
)
def test_a_run_ends_at_its_first_limit_with_an_evaluation(limits, trainer_limits, frames, updates, evaluated):
    model, watch = ppo(), Watch()
    fitter = fit(model, data(**limits), root="run", callbacks=[watch], **trainer_limits)
    assert (model.frames, model.updates, fitter.global_step, watch.evaluated) == (frames, updates, updates, evaluated)
    assert toys.same_weights(lrl.load_model(LAST), model)


def test_a_run_with_no_end_is_refused():
    with pytest.raises(lrl.UsageError, match="has no end"):
        fit(ppo(), data(total_frames=None))


def test_a_plain_trainer_goes_past_1000_epochs():
    fit(ppo(), root="run", max_epochs=1)
    checkpoint = torch.load(LAST)
    checkpoint["lightning_rl"]["epochs"] = 999
    torch.save(checkpoint, LAST)
    assert fit(ppo(), data(total_frames=96), LAST).current_epoch == 1002


@pytest.mark.parametrize(("total_frames", "max_steps"), [(330, -1), (None, 41)])
def test_a_run_has_about_20_epochs(total_frames, max_steps):
    module = data(total_frames=total_frames, frames_per_epoch=None, env_kwargs={})
    assert fit(ppo(batch_size=8, update_epochs=1), module, max_steps=max_steps).current_epoch == 20


@pytest.mark.slow
def test_the_x_axis_counts_whole_frames_past_what_float32_can():
    start, logger = 2**24 + 1, ListLogger()
    fit(ppo(), root="run", max_epochs=1)
    checkpoint = torch.load(LAST)
    checkpoint["state_dict"]["frames"] = torch.tensor(start)
    torch.save(checkpoint, "later.ckpt")
    module = data(total_frames=start + 16, frames_per_epoch=8)
    fit(ppo(), module, "later.ckpt", logger=logger)
    assert list(logger.curve("eval/return")) == [start + 8, start + 16]
    assert {type(step) for step, _ in logger.rows} == {int}


def test_stock_model_checkpoint_follows_eval_return():
    logger, theirs = ListLogger(), ModelCheckpoint(monitor="eval/return", mode="max", save_top_k=2, save_last=True)
    fit(ppo(lr=0.01), root="run", logger=logger, callbacks=[theirs])
    curve = logger.curve("eval/return")
    best_two = sorted(curve, key=curve.get)[-2:]
    assert {lrl.load_model(path).frames for path in theirs.best_k_models} == set(best_two)
    assert lrl.load_model(theirs.best_model_path).frames == lrl.load_model(BEST).frames == best_two[-1]
    assert lrl.load_model(LAST).frames == 72 and len(list(LAST.parent.iterdir())) == 4


def test_a_stock_checkpoint_from_within_a_rollout_resumes_exactly():
    whole, resumed = ppo(), ppo()
    fit(whole, root="run", callbacks=[ModelCheckpoint(filename="{step}", every_n_train_steps=17, save_top_k=-1)])
    fit(resumed, ckpt_path=LAST.with_name("step=17.ckpt"))
    assert toys.same_weights(resumed, whole)


def test_early_stopping_follows_eval_return_and_keeps_its_patience_across_a_resume():
    def train(**arguments):
        model, stopping = ppo(), EarlyStopping("eval/return", mode="max", patience=3)
        fit(model, data(toys.Counting, total_frames=999), root="run", callbacks=[stopping], **arguments)
        return model.frames

    assert train(max_epochs=2) == 48
    assert train(ckpt_path=LAST) == 96 == lrl.load_model(LAST).frames


def test_csv_tensorboard_and_a_users_logger_get_the_same_raw_figures():
    own, module = ListLogger(), lambda: data(toys.Counting, reward_scale=100)
    fit(ppo(), module(), logger=[CSVLogger("logs", "csv", 0), own])
    fit(ppo(), module(), root="run", logger=True)
    rows = list(csv.DictReader(Path("logs/csv/version_0/metrics.csv").read_text().splitlines()))
    board = read_scalars(list(Path("run").glob("events.*")))
    for name, value in {"train/return": 7, "eval/return": 7, "eval/length": 7, "eval/return_std": 0}.items():
        in_csv = {int(row["step"]): float(row[name]) for row in rows if row[name]}
        assert own.curve(name) == in_csv == board[name] == dict.fromkeys([24, 48, 72], value)
    assert list(own.curve("loss/actor")) == [24, 48, 72] and own.settings["update_epochs"] == 2


def test_logs_are_on_the_disk_when_an_epoch_is_saved():
    written = []
    read = At(1, 0, lambda: written.append(read_scalars([Path("logs/csv/version_0/metrics.csv")])))
    fit(ppo(), logger=CSVLogger("logs", "csv", 0), callbacks=[read])
    assert list(written[0]["eval/return"]) == [24]


def test_the_progress_bar_counts_the_runs_frames(capsys):
    fit(ppo(), data(toys.Counting), enable_progress_bar=True, callbacks=[lrl.RunProgressBar()])
    shown = capsys.readouterr()
    assert "72.0/72.0" in shown.err and "frames" in shown.err and "return=7, eval=7" in shown.err
    assert "Epoch" not in shown.out + shown.err


@pytest.mark.parametrize(
    ("arguments", "shares"),
    [  # Four rollouts, whose middles are at 1/8, 3/8, 5/8 and 7/8 of the run.
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [7 / 8, 5 / 8, 3 / 8, 1 / 8]),
        ({"schedule": "cosine"}, [0.96194, 0.69134, 0.30866, 0.03806]),
        ({"schedule": "step", "lr_milestones": [0.25, 0.75], "lr_factor": 0.5}, [1, 0.5, 0.5, 0.25]),
        ({"schedule": "linear", "warmup": 0.5}, [0.25, 0.75, 0.75, 0.25]),
    ],
)
def test_schedules_follow_frames_in_every_group(arguments, shares):
    watch = Watch(lambda trainer, *_: [group["lr"] for group in trainer.optimizers[0].param_groups])
    fit(ppo(lr=0.01, critic_lr=0.1, **arguments), data(total_frames=32), callbacks=[watch])
    np.testing.assert_allclose(watch.seen, np.outer(np.repeat(shares, 4), [0.01, 0.1]), rtol=1e-4)


def test_gradient_norms_are_logged_as_percentiles_from_before_clipping():
    class Norms(L.Callback):
        def on_after_backward(self, trainer, model):
            norms.append(math.hypot(*(weights.grad.norm() for weights in model.critics.parameters())))

    norms, logger = [], ListLogger()
    fit(ppo(max_grad_norm=1e-4), data(total_frames=24), logger=logger, callbacks=[Norms()])
    for percent in (50, 90, 99):
        assert logger.curve(f"grad_norm/critic_p{percent}")[24] == pytest.approx(np.percentile(norms, percent), 1e-4)


def test_an_overflow_of_16_bit_training_is_left_out_of_the_percentiles():
    means = MetricMeans()
    for value in (1.0, math.inf, 3.0):
        means.add({"grad_norm/all": torch.tensor(value)})
    assert means.take()["grad_norm/all_p50"] == 2


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_validate_and_test_score_a_model_or_a_checkpoint_and_change_nothing(stage):
    model = ppo()
    fitter = fit(model, root="run")
    score, files = fitter.callback_metrics["eval/return"].item(), sorted(Path("run").rglob("*"))
    (same,) = getattr(fitter, stage)(model, data(), verbose=False)
    (loaded,) = getattr(toys.trainer(), stage)(ppo(), data(), LAST, verbose=False)
    assert same["eval/return"] == loaded["eval/return"]
    assert (same["eval/return"] == score) == (stage == "validate"), "A test plays other episodes."
    assert toys.same_weights(model, lrl.load_model(LAST)) and sorted(Path("run").rglob("*")) == files


def fit_under_ddp_fork():
    model = ppo()
    fitter = fit(model, devices=2, strategy="ddp_fork", root="run")
    return model.frames, toys.same_weights(model, lrl.load_model(LAST)), "eval/return" in fitter.callback_metrics


def test_ddp_fork_brings_the_weights_home():
    assert in_child(fit_under_ddp_fork) == (0, (80, True, True))


def first_observations():
    seen = []
    for seed in (0, 1, 0):
        watch = Watch(lambda trainer, model, batch: batch["observation"].tolist())
        model = ppo(rollout_steps=1, batch_size=2)
        fit(model, data(seed=seed), devices=4, max_steps=1, callbacks=[watch])
        seen.append(sorted(map(tuple, watch.seen[0])))
    return seen


@pytest.mark.slow
def test_no_two_envs_of_four_ranks_and_two_seeds_share_a_stream():
    statuses, ranks = on_ranks(first_observations, ranks=4)
    assert statuses == [0] * 4 and all(first == again for first, _, again in ranks)
    assert len({start for first, second, _ in ranks for start in first + second}) == 16


class Numbering(lrl.DQN):
    def training_step(self, batch, batch_idx):
        self.numbers = [*getattr(self, "numbers", []), batch_idx]
        return super().training_step(batch)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers = getattr(self, "transfers", 0) + 1
        return batch


@pytest.mark.filterwarnings("ignore:You have overridden")
@pytest.mark.parametrize("profiler", [None, "simple"])
def test_a_step_gets_its_index_and_runs_the_batch_hooks_and_the_profiler(profiler):
    model, fitter = Numbering(lrl.MLP([4]), batch_size=4), toys.trainer(profiler=profiler, max_steps=3)
    fitter.fit(model, lrl.RolloutDataModule(toys.Match, total_frames=400, seed=0, frames_per_epoch=400))
    assert (model.numbers, model.transfers >= 3) == ([0, 1, 2], True)
    if profiler:
        assert len(fitter.profiler.recorded_durations["run_training_batch"]) == 3
