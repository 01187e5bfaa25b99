"""What users of Lightning do by habit either works or is refused by its name."""

import warnings
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

import lightning_rl as lrl
from lightning_rl.compile import inductor
from lightning_rl.errors import UsageError
from tests import toys
from tests.compiling import as_traced
from tests.processes import on_ranks
from tests.runs import ListLogger, data, fit, ppo


class Reporting(lrl.PPO):
    def prepare(self, rollout):
        self.record({"own/recorded": torch.tensor(float(self.frames)), "plain": 2})
        self.log("own/logged", self.frames)
        return super().prepare(rollout)


REPORTING = partial(Reporting, lrl.MLP([8]), lrl.MLP([8]), rollout_steps=4, batch_size=4, update_epochs=2)


@pytest.mark.parametrize("compile", [False, True])
def test_what_prepare_records_or_logs_is_averaged_and_logged(compile, monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    logger = fit(REPORTING(compile=compile), logger=ListLogger()).logger
    assert logger.curve("own/recorded") == logger.curve("own/logged") == {24: 16, 48: 40, 72: 64}
    assert logger.curve("plain") == {24: 2, 48: 2, 72: 2}


def test_a_federations_clients_record_and_log_too():
    clients = lrl.FederatedDataModule(toys.Aim, [{}, {}], total_frames=16, frames_per_epoch=16, seed=0, num_envs=2)
    logger = fit(lrl.Federated(REPORTING(), merge_interval=4), clients, logger=ListLogger()).logger
    assert [*logger.curve("own/recorded").values()] == [*logger.curve("own/logged").values()] == [12]


class Recording(L.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        self.record({"own/batch": trainer.global_step})

    def on_validation_end(self, trainer, model):
        model.record({"own/validation": float(model.frames)})

    def on_train_epoch_end(self, trainer, model):
        self.record({"own/epoch": trainer.current_epoch})

    def on_test_epoch_end(self, trainer, model):
        self.record({"own/test": 5})


def test_a_callback_can_record_in_any_hook():
    fitter = fit(ppo(), callbacks=[Recording()], logger=ListLogger(), num_sanity_val_steps=0)
    fitter.test(fitter.model, data(), verbose=False)
    assert fitter.logger.curve("own/validation") == {24: 24, 48: 48, 72: 72}
    assert fitter.logger.curve("own/epoch") == {24: 0, 48: 1, 72: 2}
    assert fitter.logger.curve("own/batch") == {24: 6, 48: 17.5, 72: 29.5}  # A log precedes its last batch's hook.
    assert fitter.logger.curve("own/test") == {72: 5}


def test_a_test_or_a_validation_after_a_fit_leaves_its_curve_alone():
    fitter = fit(ppo(), logger=ListLogger())
    rows = len(fitter.logger.rows)
    (tested,) = fitter.test(fitter.model, data(), verbose=False)
    (validated,) = fitter.validate(fitter.model, data(), verbose=False)
    assert not [name for _, metrics in fitter.logger.rows[rows:] for name in metrics if name.startswith("eval/")]
    assert fitter.logger.curve("test/return") == {72: pytest.approx(tested["eval/return"])}
    assert fitter.logger.curve("validate/return") == {72: pytest.approx(validated["eval/return"])}


def warnings_of_a_test():
    with warnings.catch_warnings(record=True, action="always") as caught:
        (scores,) = toys.trainer(devices=2).test(ppo(), data(), verbose=False)
    return scores["eval/length"], [str(each.message) for each in caught if "sync_dist" in str(each.message)]


def test_a_test_on_several_ranks_gives_no_advice_about_our_own_metrics():
    assert on_ranks(warnings_of_a_test) == ([0, 0], [(7, []), (7, [])])


def test_torch_compile_is_refused_and_the_model_then_trains():
    model = ppo()
    with pytest.raises(UsageError, match=r"torch\.compile.*compile=True"):
        fit(torch.compile(model))
    assert fit(model, max_steps=2).global_step == 2


@pytest.mark.parametrize("kind", [FSDPStrategy, ModelParallelStrategy])
def test_a_strategy_that_divides_the_weights_is_refused(kind, monkeypatch):
    fitter = toys.trainer()
    fitter._accelerator_connector.strategy = kind()  # The Trainer itself would ask for a GPU.
    monkeypatch.setattr(kind, "teardown", lambda self: None)
    with pytest.raises(UsageError, match=f"{kind.__name__}.*ddp"):
        fitter.fit(ppo(), data())


def test_overfit_batches_is_refused():
    with pytest.raises(UsageError, match="overfit_batches"):
        fit(ppo(), overfit_batches=2)


def test_calling_or_converting_the_model_names_the_policy_and_the_export():
    model = ppo().build(data().spaces)
    for use in (partial(model, torch.zeros(1, 2)), partial(model.to_onnx, "model.onnx"), model.to_torchscript):
        with pytest.raises(UsageError, match=r"model\.policy\(\).*export"):
            use()
