import csv
import math
import signal
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint, ModelPruning
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile import inductor, lowering
from lightning_rl.compile.acting import CompiledActing
from lightning_rl.compile.parts import PARTS
from lightning_rl.policy import DeterministicActor
from lightning_rl.training import steps as updates
from tests.compiling import AIM, MODELS, NET, as_traced, assert_same_as_eager, fit
from tests.processes import on_ranks
from tests.toys import RAW, Lamp, Match, Team, same_weights, trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_compiled_update_gives_the_eager_weights(name):
    assert_same_as_eager(*MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_every_algorithm_is_traced_to_its_eager_update(name, traced_only):
    assert_same_as_eager(*MODELS[name])


@pytest.mark.parametrize(
    "kwargs",
    [{"max_steps": 7}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, {"precision": "bf16-mixed"}],
)
def test_the_trainers_settings_hold(kwargs, traced_only):
    assert_same_as_eager(*MODELS["ppo"], **kwargs)


def test_a_dead_units_moments_fall_to_zero_and_never_become_subnormal():
    average, square, gradient = torch.full((2,), 1e-30), torch.full((2,), 1e-30), torch.tensor([0.0, 1e-10])
    settings = {"lr": 1e-3, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0, "eps": 1e-8, "amsgrad": 0, "maximize": 0}
    for _ in range(30):  # Halved so often, 1e-30 would be a subnormal 1e-39.
        lowering._lower_adamw([torch.ones(2)], [gradient], [average], [square], [], [torch.ones(())], **settings)
    assert_close(torch.stack([average, square]), torch.tensor([[0, 1e-10], [0, 1e-20]]), atol=0, rtol=1e-5)


@pytest.fixture
def compiled_steps(monkeypatch, traced_only):
    steps, call = [], CompiledActing.__call__
    monkeypatch.setattr(CompiledActing, "__call__", lambda self: steps.append(1) or call(self))
    return steps


@pytest.mark.parametrize("name", MODELS)
def test_every_algorithm_acts_through_a_graph(name, compiled_steps):
    model = fit(MODELS[name][0](compile=True), MODELS[name][1]).model
    at_random = 0
    if model.off_policy:  # The prefill, and the rollout after it where epsilon falls from 1.
        at_random = 12 // 2 + (model.rollout_size().steps if model.epsilon.start == 1 else 0)
    assert len(compiled_steps) == model.frames / 2 - at_random > 0


def test_groups_that_act_at_random_draw_what_eager_ones_do(compiled_steps):
    teams = partial(lrl.RolloutDataModule, partial(Team, AIM), 2, 48, seed=0, teams={"a": ["*0"], "b": ["*1"]})
    epsilon = {"epsilon_start": 0.5, "epsilon_end": 0.5}
    models = [lrl.MADDPG(NET, NET, batch_size=8, prefill_frames=12, compile=on, **epsilon) for on in (False, True)]
    for model in models:
        trainer(limit_val_batches=0).fit(model, teams())
    assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)
    assert (len(model.actors), len(compiled_steps)) == (2, 18)


def test_acting_goes_on_eagerly_once_a_number_of_the_actor_changes(compiled_steps):
    louder = LambdaCallback(on_train_epoch_end=lambda _, model: setattr(model.actors[0], "noise_std", 0.9))
    assert_same_as_eager(MODELS["td3"][0], AIM, callbacks=[louder])
    assert len(compiled_steps) == 2  # The first epoch's 8 steps, less the prefill's 6.


class Counting(DeterministicActor):
    def prefer(self, outputs, step, explore):
        self.calls.append(explore)
        return super().prefer(outputs, step, explore)


class WithOwnActor(lrl.DDPG):
    def build_actor(self, group):
        actor = Counting(group, NET)
        actor.calls = []
        return actor


def test_a_users_actor_is_called_at_every_step(traced_only):
    assert sum(fit(WithOwnActor(batch_size=8, compile=True), AIM).model.actors[0].calls) == 24


@pytest.mark.parametrize("name", ["ppo", "td3"])
def test_a_pruned_run_goes_on_eagerly(name, traced_only):
    (make, env), models = MODELS[name], []
    with pytest.warns(UserWarning, match="compile=True is ignored.*its work changes Linear.weight"):
        for compile in (False, True):
            models.append(make(compile=compile))
            pruning = ModelPruning("l1_unstructured", amount=0.3, use_lottery_ticket_hypothesis=False)
            data = lrl.RolloutDataModule(env, 2, 48, seed=0, eval_episodes=1, frames_per_epoch=16)
            trainer(callbacks=[pruning]).fit(models[-1], data)
    assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)


def with_sgd(**arguments):
    return MODELS["td3"][0](**arguments).use_optimizer(partial(torch.optim.SGD, lr=0.01, momentum=0.9))


@pytest.mark.parametrize("name", ["ppo-beta-lstm", "td3", "sac"])
def test_accumulated_gradients_come_from_a_graph(name, traced_only):
    assert_same_as_eager(*MODELS[name], accumulate_grad_batches=3)


def test_accumulation_may_begin_in_mid_run_and_the_optimiser_may_be_any(traced_only):
    assert_same_as_eager(*MODELS["ppo"], callbacks=[GradientAccumulationScheduler({1: 2})])
    assert_same_as_eager(with_sgd, AIM)


def test_a_scaled_loss_skips_the_same_overflowing_steps(traced_only):
    scales = []
    for compile in (False, True):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**22))
        fitter = fit(MODELS["ppo"][0](compile=compile), AIM, plugins=[plugin])
        scales.append(
            (plugin.scaler.get_scale(), fitter.callback_metrics["grad_norm/actor_p50"], fitter.model.state_dict())
        )
    assert_close(*scales, atol=2e-5, rtol=1e-3)
    assert 2.0**10 < scales[0][0] < 2.0**22 and scales[0][1] < 100


class Unsound(lrl.PPO):
    """Cannot be traced on the second rank."""

    def loss(self, batch):
        loss = super().loss(batch)
        return loss if self.global_rank == 0 or loss.item() else None


def compile_on_ranks():
    inductor.for_cpu = as_traced
    for name in ("ppo", "td3", "vdn"):
        assert_same_as_eager(*MODELS[name], devices=2)
    assert_same_as_eager(*MODELS["ppo"], devices=2, accumulate_grad_batches=2)
    model = Unsound(NET, NET, rollout_steps=8, batch_size=8, compile=True)
    with warnings.catch_warnings(record=True) as caught:
        trainer(devices=2).fit(model, lrl.RolloutDataModule(AIM, 2, 96, seed=0, eval_episodes=2))
    ignored = sum("compile=True is ignored" in str(each.message) for each in caught)
    return ignored, [weights.tolist() for weights in model.parameters()]


def test_ranks_get_the_weights_of_eager_ddp_and_stay_together_if_one_cannot_compile():
    statuses, (first, second) = on_ranks(compile_on_ranks)
    assert (statuses, first[0], second[0]) == ([0, 0], 0, 1) and first[1] == second[1]


def count_collectives():
    inductor.for_cpu = as_traced
    counts = {}
    for name, make in {
        "PPO": partial(lrl.PPO, NET, NET, rollout_steps=32, batch_size=8, update_epochs=8),
        "DDPG": partial(lrl.DDPG, NET, NET, batch_size=8, prefill_frames=8, updates_per_frame=0.5, **RAW),
    }.items():
        for compile in (False, True):
            model, marks = make(compile=compile), []
            finish = model.after_update

            def mark(marks=marks, finish=finish):
                marks.append(torch.distributed.group.WORLD._get_sequence_number_for_group())
                finish()

            model.after_update, model.compile_safe = mark, True
            fitter = trainer(devices=2, log_every_n_steps=10**6, limit_val_batches=0)
            fitter.fit(model, lrl.RolloutDataModule(AIM, 2, 384, seed=0, frames_per_epoch=384))
            counts[name, compile] = (marks[-1] - marks[2]) / (len(marks) - 3)
    return counts


def test_an_update_costs_one_collective_beside_the_one_that_lightning_makes_for_each_of_its_steps():
    statuses, (counts, _) = on_ranks(count_collectives)
    assert statuses == [0, 0]
    assert all(0 <= count - (1 if compile else 2) < 0.1 for (_, compile), count in counts.items()), counts


def test_checkpoints_fall_on_their_steps_and_resume_exactly(tmp_path, traced_only):
    make, env = MODELS["ppo"]
    every_third = ModelCheckpoint(tmp_path / "steps", "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = fit(make(compile=True), env, default_root_dir=tmp_path / "run", callbacks=[every_third])
    assert {path.name for path in (tmp_path / "steps").iterdir()} == {f"step={step}.ckpt" for step in (3, 6, 9, 12)}
    assert same_weights(fit(make(compile=True), env, tmp_path / "steps/step=6.ckpt").model, whole.model)


class Interrupted(lrl.DDPG):
    compile_safe = True

    def after_update(self):
        super().after_update()
        if self.updates == 5:
            signal.raise_signal(signal.SIGTERM)


class Passive(LambdaCallback):
    compile_safe = True
    every_update = False


def test_a_step_spans_rollouts_but_logs_and_schedules_as_eager_steps_do(tmp_path, traced_only, monkeypatch):
    monkeypatch.setattr(updates, "LONGEST_STEP", math.inf)
    logs, steps = [], []
    for compile in (False, True):
        logger, ends = CSVLogger(tmp_path / str(compile)), []
        counter = Passive(on_train_batch_end=lambda trainer, *_, ends=ends: ends.append(trainer.global_step))
        model = lrl.DDPG(NET, NET, batch_size=8, updates_per_frame=0.5, schedule="linear", compile=compile)
        fit(model, AIM, logger=logger, log_every_n_steps=3, callbacks=[counter])
        with Path(logger.log_dir, "metrics.csv").open() as file:
            logs.append([(row["step"], row["lr/actor"]) for row in csv.DictReader(file)])
        steps.append(ends)
    assert logs[0] == logs[1]
    assert steps == [list(range(1, 19)), [2, 5, 8, 10, 13, 16, 18]]


def test_a_slow_step_lets_callbacks_have_their_turn(traced_only, monkeypatch):
    monkeypatch.setattr(updates, "LONGEST_STEP", -1)
    assert fit(MODELS["ppo"][0](compile=True), AIM, max_time={"microseconds": 1}).global_step == 1


def test_epochs_end_as_eager_ones_do_where_a_rollout_earns_no_update(traced_only):
    make = partial(lrl.DQN, NET, batch_size=8, rollout_steps=1, updates_per_frame=0.1, prefill_frames=4)
    assert_same_as_eager(make, Lamp, max_epochs=2)


def test_a_signal_ends_a_step_after_its_present_update(tmp_path, traced_only):
    model = Interrupted(NET, NET, batch_size=8, updates_per_frame=2, compile=True)
    with pytest.raises(SystemExit):
        fit(model, AIM, default_root_dir=tmp_path)
    assert model.updates == model.trainer.global_step == 5


class Branching(lrl.DQN):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if loss.item() > 0 else -loss


class Annealing(lrl.DQN):
    def loss(self, batch):
        return super().loss(batch) / (1 + self.updates)


class Fade(nn.Module):
    share = np.float32(1)

    def forward(self, inputs):
        return inputs * self.share


class Fading(lrl.DQN):
    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.actors[0].tower.body.append(Fade())

    def after_update(self):
        self.actors[0].tower.body[-1].share *= 0.5


class Progressing(lrl.DQN):
    def loss(self, batch):
        return super().loss(batch) * self.run.progress


class AnnealingByBuffer(lrl.DQN):
    compile_safe = True

    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.register_buffer("divisor", torch.ones(()))

    def loss(self, batch):
        return super().loss(batch) / self.divisor

    def after_update(self):
        super().after_update()
        self.divisor += 1


def test_a_changing_number_is_compiled_once_it_is_a_buffer_as_advised(traced_only):
    eager, in_buffer = Annealing(NET, batch_size=8), AnnealingByBuffer(NET, batch_size=8, compile=True)
    for model in (eager, in_buffer):
        fit(model, Match)
    assert_close(eager.actors.state_dict(), in_buffer.actors.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["ppo-beta-lstm", "td3"])
def test_with_no_compiler_the_graphs_run_operator_by_operator(name, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="no C.. compiler, so graphs run operator by operator"):
        _, model = assert_same_as_eager(*MODELS[name])
    assert model.compiled_parts.in_use == set(PARTS)


def broken_compiler(*args):
    raise OSError("The compiler has crashed")


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "reason"),
    [
        (Branching, {"accumulate_grad_batches": 2}, "values with item"),
        (Annealing, {"accumulate_grad_batches": 2}, "loss reads self.updates"),
        (Branching, {}, "values with item"),
        (Annealing, {}, "loss reads self.updates"),
        (Fading, {}, "Fading.after_update may change"),
        (Progressing, {}, "loss reads self.run.progress"),
        (lrl.DQN, {}, "compiler"),
    ],
)
def test_where_it_cannot_apply_it_says_so_once_and_runs_eagerly(algorithm, kwargs, reason, monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", broken_compiler if reason == "compiler" else as_traced)
    models = [algorithm(NET, batch_size=8, compile=compile) for compile in (False, True)]
    with pytest.warns(UserWarning, match=f"compile=True is ignored.*{reason}") as caught:
        for model in models:
            trainer(**kwargs).fit(model, lrl.RolloutDataModule(Match, total_frames=48, seed=0, frames_per_epoch=48))
    assert sum("compile=True" in str(each.message) for each in caught) == 1
    assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)
