"""Each entry of `internals.py` does what its reason says, and nothing else reaches into a dependency."""

import ast
import re
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy

import lightning_rl as lrl
from lightning_rl import internals
from tests import toys
from tests.runs import LAST, Watch, fit, ppo

PACKAGE = Path(lrl.__file__).parent
# The private names of other libraries that are used outside internals.py. docs/architecture.md gives the reasons.
ELSEWHERE = {
    *("_foreach_lerp_", "_foreach_mul", "_fused_adamw_", "_inductor", "_dynamo", "_C", "_aoti", "_foreach_copy_"),
    *("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
    *("_schema", "_index_put_impl_", "_unsafe_view"),
    *("_max_episode_steps", "_env", "_get_file_writer", "_run_exitfuncs", "_backward_hooks"),
}


@pytest.mark.slow
def test_no_other_file_uses_a_private_name_that_is_not_listed():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.name != "internals.py"]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.fullmatch(r"_[^_].*", node.attr)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    ours |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert {node.attr for node in attributes} - ours - {"_asdict", "_replace", "_exit"} == ELSEWHERE


def test_trainer_of():
    model = ppo()
    assert internals.trainer_of(model) is None
    assert fit(model, max_steps=1) is internals.trainer_of(model)


def test_set_callbacks_keeps_the_tuners_first():
    trainer, (finder, ours, theirs) = toys.trainer(), (LearningRateFinder(), L.Callback(), L.Callback())
    internals.set_callbacks(trainer, [ours], [theirs, finder])
    assert trainer.callbacks == [finder, ours, theirs]


def test_plan_limits_fills_only_what_is_open_and_own_limit_tells_them_apart():
    trainer = toys.trainer(max_epochs=4)
    internals.plan_limits(trainer, epochs=9, updates=50)
    assert (trainer.max_epochs, trainer.max_steps) == (4, 50)
    assert (internals.own_limit(trainer, "max_epochs"), internals.own_limit(trainer, "max_steps")) == (4, None)


def test_expect_batches_and_mark_last_batch_give_each_epoch_its_length():
    ends = []

    class Ends(Watch):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if trainer.is_last_batch:
                ends.append((batch_idx + 1, trainer.num_training_batches, internals.epochs_done(trainer)))

    fit(ppo(target_kl=1e-12, lr=0.01), callbacks=[watch := Ends()])
    assert ends == [(6, 12, 1), (6, 12, 2), (6, 12, 3)] and watch.evaluated == [24, 48, 72]


def test_ending_run_gives_the_settings_back():
    trainer = toys.trainer(min_epochs=3, min_steps=9, check_val_every_n_epoch=4)
    with internals.ending_run(trainer):
        assert trainer.should_stop and not trainer.min_epochs and not trainer.min_steps
    assert (trainer.min_epochs, trainer.min_steps, trainer.check_val_every_n_epoch) == (3, 9, 4)


def test_count_updates_and_resume_at_epoch_start():
    trainer = fit(ppo(), max_steps=2)
    internals.count_updates(trainer, 5)
    assert trainer.global_step == 7
    internals.resume_at_epoch_start(trainer, epochs=4, updates=30)
    assert (trainer.current_epoch, trainer.global_step) == (4, 30)


@pytest.mark.parametrize("due", [True, False])
def test_set_log_step(due):
    trainer = toys.trainer()
    trainer.training = True
    internals.set_log_step(trainer, 2**40, due)
    assert (trainer._logger_connector.should_update_logs, trainer.fit_loop.epoch_loop._batches_that_stepped) == (
        due,
        2**40,
    )


def test_only_the_default_logger_is_held_and_placed():
    theirs = toys.trainer(default_root_dir="run", logger=TensorBoardLogger("run", default_hp_metric=False))
    assert internals.hold_default_logger(theirs) is None
    trainer = toys.trainer(default_root_dir="run")
    logger = internals.hold_default_logger(trainer)
    logger.log_metrics({"early": 1.0}, 0)
    assert trainer.loggers == [logger] and not Path("run").exists()
    internals.place_logger(trainer, logger, "elsewhere")
    logger.log_metrics({"late": 1.0}, 0)
    assert list(Path("elsewhere").glob("events.*"))


def test_take_early_sigterm():
    trainer = toys.trainer()
    trainer._signal_connector.received_sigterm = True
    assert [internals.take_early_sigterm(trainer) for _ in range(2)] == [True, False]


def test_requeue_signals():
    assert internals.requeue_signals(toys.trainer(plugins=[SLURMEnvironment()])) == [signal.SIGUSR1]
    assert internals.requeue_signals(toys.trainer(plugins=[SLURMEnvironment(auto_requeue=False)])) == []


def test_wait_for_ranks():
    trainer, rank = toys.trainer(devices=2, strategy="ddp"), subprocess.Popen([sys.executable, "-c", "exit(143)"])
    trainer.strategy.launcher.procs.append(rank)
    internals.wait_for_ranks(trainer)
    assert (rank.returncode, trainer.strategy.launcher.procs) == (143, [])


def test_set_collective_timeout(monkeypatch):
    timeouts, trainer = [], toys.trainer(devices=2, strategy=DDPStrategy(timeout=timedelta(seconds=90)))
    monkeypatch.setattr("torch.distributed.distributed_c10d._set_pg_timeout", timeouts.append)
    for seconds in (5, None):
        internals.set_collective_timeout(trainer, seconds)
    assert [each.seconds for each in timeouts] == [5, 90]


def test_steps_between_saves():
    trainer = fit(ppo(), root="run", callbacks=[ModelCheckpoint(every_n_train_steps=7)], max_steps=1)
    assert internals.steps_between_saves(trainer) == [7] and LAST.exists()
