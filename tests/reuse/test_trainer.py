"""The Trainer's other entry points, hooks and plugins work as they do for any LightningModule."""

import warnings
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import BatchSizeFinder, EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR

import lightning_rl as lrl
from lightning_rl.cli import main
from tests import toys
from tests.cases import AIM, ALGORITHMS, CASES, offline, train
from tests.runs import LAST, At, ListLogger, Watch, data, fit, ppo, replaying

BOTH = pytest.mark.parametrize("make", [ppo, replaying])


def subclass(model, **members):
    return type(f"My{type(model).__name__}", (type(model),), members)(**model.arguments)


def rates():
    return Watch(lambda trainer, *_: (trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]))


def halving(self):
    optimizer = torch.optim.SGD([x for x in self.parameters() if x.requires_grad], lr=0.04)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": StepLR(optimizer, 1, 0.5), "interval": "epoch"}}


@BOTH
@pytest.mark.parametrize("accumulate", [1, 5])
def test_an_epoch_scheduler_steps_once_an_epoch_also_across_a_resume(make, accumulate):
    watch, arguments = rates(), {"accumulate_grad_batches": accumulate}
    fit(subclass(make(), configure_optimizers=halving), root="run", max_epochs=2, callbacks=[watch], **arguments)
    fit(subclass(make(), configure_optimizers=halving), ckpt_path=LAST, callbacks=[watch], **arguments)
    assert sorted(set(watch.seen)) == [(0, 0.04), (1, 0.02), (2, 0.01)]


def test_a_plateau_scheduler_follows_the_evaluation():
    def plateau(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.04)
        scheduler = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "eval/return"}

    watch = rates()
    fit(subclass(ppo(), configure_optimizers=plateau), data(toys.Counting), callbacks=[watch])
    assert sorted(set(watch.seen)) == [(0, 0.04), (1, 0.04), (2, 0.02)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("REINFORCE", "Federated"))])
def test_the_estimate_of_the_updates_is_exact(name):
    estimates = []
    note = LambdaCallback(on_fit_start=lambda trainer, _: estimates.append(trainer.estimated_stepping_batches))
    model, fitter = train(CASES[name], callbacks=[note], limit_val_batches=0)
    assert estimates == [model.updates] == [fitter.estimated_stepping_batches]


@pytest.mark.slow
@settings(max_examples=20)
@given(st.data())
def test_the_estimate_is_exact_for_any_sizes(choices):
    def pick(*values):
        return choices.draw(st.sampled_from(values))

    if pick(True, False):
        model = ppo(rollout_steps=pick(4, 5), batch_size=pick(3, 4), update_epochs=pick(1, 2))
    else:
        model = replaying(rollout_steps=pick(None, 3), updates_per_frame=pick(0.1, 0.7), prefill_frames=pick(None, 17))
    module = data(num_envs=pick(1, 3), total_frames=pick(41, 60), frames_per_epoch=pick(None, 7, 24))
    fitter = fit(model, module, accumulate_grad_batches=pick(1, 3), max_epochs=pick(None, 2), limit_val_batches=0)
    assert (fitter.estimated_stepping_batches, fitter.global_step) == (model.updates, model.updates)


@pytest.mark.parametrize("model", [lambda: ppo(target_kl=1e-12, lr=0.01), lambda: lrl.REINFORCE(lrl.MLP([8]))])
def test_the_estimate_is_a_bound_where_the_data_decides(model):
    fitter = fit(model())
    assert 0 < fitter.global_step < fitter.estimated_stepping_batches <= 36


def test_a_run_that_outgrows_its_estimate_is_not_cut_short():
    model, watch = ppo(), Watch()
    fit(model, callbacks=[At(0, 0, lambda: setattr(model, "update_epochs", 5)), watch])
    assert (model.frames, watch.evaluated) == (72, [24, 48, 72]) and model.updates == 4 + 8 * 10


@BOTH
def test_one_cycle_spans_the_run(make):
    watch = rates()
    fit(make().use_optimizer(lr_scheduler=partial(OneCycleLR, max_lr=0.01)), callbacks=[watch])
    seen = [rate for _, rate in watch.seen]
    assert (seen[0], seen[-1]) == pytest.approx((0.01 / 25, 0.01 / 25e4)) and max(seen) > 0.0098


@pytest.mark.slow
def test_the_command_takes_an_optimiser_and_a_scheduler_and_resumes_with_them(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    flags = "--model PPO --model.rollout_steps 8 --data.env CartPole-v1 --data.total_frames 192 --data.eval_episodes 1"
    flags += " --optimizer SGD --optimizer.momentum 0.8 --lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.01"
    flags += " --trainer.accelerator cpu"
    assert main(f"fit {flags} --trainer.default_root_dir whole".split()) == 0
    stop = "--trainer.callbacks=EarlyStopping --trainer.callbacks.monitor=eval/return"
    stop += " --trainer.callbacks.stopping_threshold=1e9"
    assert main(f"fit {flags} --trainer.default_root_dir run {stop}".split()) == 0
    assert (
        "momentum_buffer" in torch.load(LAST)["optimizer_states"][0]["state"][0] and lrl.load_model(LAST).frames == 64
    )
    assert main(["fit", "--ckpt_path", str(LAST), "--optimizer", "Adam", "--trainer.callbacks=[]"]) == 2
    assert main(["fit", "--ckpt_path", str(LAST), "--trainer.callbacks=[]"]) == 0
    assert toys.same_weights(lrl.load_model(LAST), lrl.load_model("whole/checkpoints/last.ckpt"))


def test_a_federations_clients_take_the_chosen_optimiser():
    case = ALGORITHMS["Federated"]
    model = case.make(case.network).use_optimizer(partial(torch.optim.RMSprop))
    fit(model, case.source(case.env, 0, 1)[0])
    assert {type(client.optimizer) for client in model.clients.values()} == {torch.optim.RMSprop}


def test_a_rate_that_a_callback_sets_is_kept_also_across_a_resume():
    def lower(trainer, model):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.001

    watch, make = rates(), partial(ppo, lr=0.01, schedule="constant")
    fit(make(), root="run", max_epochs=2, callbacks=[LambdaCallback(on_train_epoch_start=lower), watch])
    fit(make(), ckpt_path=LAST, callbacks=[watch])
    assert sorted(set(watch.seen)) == [(0, 0.01), (1, 0.001), (2, 0.001)]


def test_what_a_hook_logs_is_on_the_frames_axis_every_so_many_updates():
    def on_train_batch_end(self, *_):
        self.log("update", float(self.updates))

    def on_train_epoch_end(self):
        self.log("at_the_end", 1.0)

    def on_validation_epoch_end(self):
        self.log("validated", 1.0)

    hooks = {hook.__name__: hook for hook in (on_train_batch_end, on_train_epoch_end, on_validation_epoch_end)}
    logger = ListLogger()
    fitter = fit(subclass(ppo(), **hooks), logger=logger, log_every_n_steps=10)
    assert logger.curve("update") == {24: 10, 40: 20, 64: 30, 72: 36} and fitter.log_every_n_steps == 10
    assert list(logger.curve("at_the_end")) == list(logger.curve("validated")) == [24, 48, 72]


def test_the_logged_hyperparameters_have_the_env_and_the_seed():
    logger, module = ListLogger(), data("Pendulum-v1", env_kwargs={}, seed=None, max_episode_steps=5)
    fit(ppo(), module, logger=logger, max_steps=1)
    assert {"env": "Pendulum-v1", "seed": module.run_seed, "update_epochs": 2}.items() <= logger.settings.items()


@BOTH
def test_the_tuners_rate_is_used_and_saved_and_the_search_leaves_no_trace(make):
    model, trainer = make(), toys.trainer(default_root_dir="run")
    found = Tuner(trainer).lr_find(model, data(), min_lr=1e-4, num_training=20, early_stop_threshold=None).suggestion()
    trainer.fit(model, data())
    direct = make(lr=found)
    fit(direct)
    assert lrl.load_model(LAST).lr == found and toys.same_weights(model, direct)
    assert not list(Path("run").glob("version_*")) and not list(Path("run").glob("lightning_logs"))


def test_the_tuner_ends_with_a_run_that_is_shorter_than_its_search():
    finder = Tuner(toys.trainer()).lr_find(ppo(), data(), max_lr=1e-2, early_stop_threshold=None)
    assert len(finder.results["lr"]) == 36


def test_validate_test_and_predict_use_initial_weights():
    source = ppo(lr=0.05)
    score = fit(source, root="run").callback_metrics["eval/return"]
    (scores,) = toys.trainer().validate(ppo(initial_weights=str(LAST)), data(), verbose=False)
    assert scores["eval/return"] == score
    for stage in ("test", "predict"):
        getattr(toys.trainer(), stage)(model := ppo(initial_weights=str(LAST)), data())
        assert toys.same_weights(model.actors, source.actors)


def test_predict_returns_episodes_that_the_policy_played_and_that_a_clone_can_learn_from():
    model, module = ppo(), data(eval_episodes=3)
    episodes = fit(model, module).predict(model, module)
    assert len({episode["observations"][0].tobytes() for episode in episodes}) == 3
    for episode in episodes:
        np.testing.assert_allclose(episode["actions"], model.policy()(episode["observations"][:-1]), rtol=1e-6)
        assert episode["terminated"].tolist() == [False] * 6 + [True] and episode["rewards"].shape == (7,)
    assert lrl.TrajectoryDataModule(episodes).trajectories.steps == 21


def test_predict_gives_each_agent_its_own_steps():
    (episode,) = toys.trainer().predict(lrl.MAPPO(), data(toys.Shifts, env_kwargs={}, eval_episodes=1))
    rewards = {agent: steps["rewards"].tolist() for agent, steps in episode.items()}
    assert rewards == {"worker_0": [1, 7], "worker_1": [1] * 4, "worker_2": [1] * 3}
    assert [steps["truncated"][-1] for steps in episode.values()] == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO-recurrent", "TD3", "MADDPG-recurrent", "Federated"])
@pytest.mark.filterwarnings("error:The episodes in progress", "error:The replay", "error:The state of")
def test_fitting_again_with_a_higher_total_goes_on_as_a_resume_does(name):
    def longer():
        module = case.source(case.env, 0, 1)[0]
        return type(module)(**module.arguments | {"total_frames": 96})

    case = CASES[name]
    model, fitter = train(case, root="run")
    resumed = case.make(case.network)
    fit(resumed, longer(), LAST)
    fitter.fit(model, longer())
    assert toys.same_weights(model, resumed)


def test_a_new_trainer_starts_a_new_run_and_says_how_to_go_on(monkeypatch):
    said, model = [], ppo()
    monkeypatch.setattr("lightning_rl.training.run_state.rank_zero_info", said.append)
    fit(model)
    fit(model, data(total_frames=24))
    assert model.frames == 24 and len(said) == 1 and "same Trainer again, or pass ckpt_path" in said[0]


def test_hooks_can_be_overridden_without_calling_super():
    stop = EarlyStopping("eval/return", mode="max", stopping_threshold=-1e9)
    nothing = dict.fromkeys(
        ["setup", "on_train_start", "on_train_batch_end", "on_save_checkpoint"], lambda *_, **__: None
    )
    model, plain = subclass(replaying(), configure_callbacks=lambda self: [stop], **nothing), replaying()
    fit(model, root="run")
    fit(plain, max_epochs=1)
    assert toys.same_weights(model, plain) and toys.same_weights(lrl.load_model(LAST), plain)


def test_the_trainer_keeps_what_it_was_given():
    class Counting(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saved.append(Path(path).name)
            super().save_checkpoint(checkpoint, path, storage_options)

    saved, logger = [], TensorBoardLogger("run", version="mine")
    given = [ModelCheckpoint(verbose=True), L.Callback()]
    limits = {"min_epochs": 2, "min_steps": 3, "check_val_every_n_epoch": 2, "max_steps": 99, "max_epochs": 9}
    fitter = fit(replaying(), root="run", callbacks=list(given), logger=logger, plugins=[Counting()], **limits)
    assert all(each in fitter.callbacks for each in given) and fitter.loggers == [logger]
    assert {name: getattr(fitter, name) for name in limits} == limits and saved.count("last.ckpt") == 3
    assert list(Path("run/lightning_logs/mine").glob("events.*"))
    assert not vars(fitter.strategy).keys() & {"save_checkpoint", "load_checkpoint", "configure_ddp"}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The replay")
        fit(replaying(), data(total_frames=96), LAST, plugins=[Counting()])


def test_last_and_best_name_the_runs_checkpoints():
    model = ppo()
    fit(ppo(), root="run", max_epochs=1)
    fitter = fit(model, ckpt_path="last", root="run", callbacks=[watch := Watch(lambda _, model, __: model.updates)])
    assert watch.seen[0] == 12
    fitter.test(model, data(), ckpt_path="best", verbose=False)
    assert toys.same_weights(model, lrl.load_model("run/checkpoints/best.ckpt"))


def test_a_datamodule_of_the_wrong_kind_is_refused_by_name():
    module = offline(AIM, 0, 1)[0]
    with pytest.raises(lrl.UsageError, match="PPO learns from a RolloutDataModule, not a TrajectoryDataModule"):
        next(module.batches(lrl.PPO().build(module.spaces), max_steps=3))
    model = lrl.TD3().build(module.spaces)
    assert [model.loss(batch).isfinite() for batch in module.batches(model, max_steps=3)] == [True] * 3
    with pytest.raises(lrl.UsageError, match="BC learns from a TrajectoryDataModule"):
        next(data().batches(lrl.BC().build(data().spaces)))


def test_predict_gives_the_rewards_from_beneath_a_reward_wrapper():
    module = data("CartPole-v1", env_kwargs={}, wrappers=[{"ClipReward": {"max_reward": 0.1}}])
    assert {reward for episode in toys.trainer().predict(ppo(), module) for reward in episode["rewards"]} == {1.0}


def test_changed_arguments_of_an_optimizer_and_a_scheduler_win_on_a_resume():
    def model(gamma, **arguments):
        return ppo(lr=0.1).use_optimizer(
            partial(torch.optim.SGD, **arguments), partial(StepLR, step_size=1, gamma=gamma)
        )

    fit(model(0.5, momentum=0.9, dampening=0.5), root="run", max_epochs=1)
    trainer = fit(model(0.1, momentum=0.2), ckpt_path=LAST, max_epochs=2)
    group = trainer.optimizers[0].param_groups[0]
    assert (group["momentum"], group["dampening"], group["lr"]) == (0.2, 0, pytest.approx(0.1 * 0.5 * 0.1))


def test_a_function_that_hides_an_optimizers_arguments_is_refused():
    with pytest.raises(lrl.UsageError, match=r"functools\.partial"):
        ppo().use_optimizer(lambda weights: torch.optim.SGD(weights, lr=0.1))


def test_the_batch_size_finder_is_refused():
    with pytest.raises(lrl.UsageError, match="BatchSizeFinder would change"):
        fit(ppo(), callbacks=[BatchSizeFinder()])


def test_log_works_during_validation():
    model = subclass(ppo(), on_validation_batch_end=lambda self, *_: self.log("own", 3.0))
    assert fit(model).callback_metrics["own"] == 3


class Halving(lrl.PPO):
    """Stores other values than it takes."""

    def __init__(self, bonus=1.0, **kwargs):
        super().__init__(gae_lambda=0.95, lr=0.01, **kwargs)
        self.bonus = bonus
        self.weight_decay /= 2


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("cls", [lrl.PPO, Halving])
def test_a_number_that_is_assigned_before_fit_is_saved_as_the_argument(cls, built):
    model, module = cls(rollout_steps=4, batch_size=4, weight_decay=0.5), data()
    assigned = {"gamma": 0.5, "max_grad_norm": None, "critic_lr": 0.25} | ({"bonus": 3} if cls is Halving else {})
    for name, value in assigned.items():
        setattr(model.build(module.spaces) if built else model, name, value)
    module.total_frames = 8
    fit(model, module, root="run", callbacks=[At(0, 0, lambda: setattr(model, "entropy_weight", 0.75))])
    loaded = lrl.load_model(LAST)
    assert {name: getattr(loaded, name) for name in assigned} == assigned
    assert loaded.weight_decay == model.weight_decay and loaded.entropy_weight != 0.75
    assert torch.load(LAST)["lightning_rl"]["config"]["data"]["init_args"]["total_frames"] == loaded.frames == 8


@pytest.mark.parametrize("name", ["gae_lambda", "lr", "weight_decay", "gamma"])
def test_a_number_that_the_constructor_would_not_set_is_not_saved_and_says_so(name):
    model = Halving(rollout_steps=4, batch_size=4)
    before = getattr(model, name)
    setattr(model, name, 1.5 if name == "gamma" else 0.25)
    with pytest.warns(UserWarning, match=f"{name} that was assigned to Halving is not saved"):
        fit(model, root="run", max_steps=1)
    assert getattr(lrl.load_model(LAST), name) == before


def test_a_number_that_is_assigned_to_a_federations_algorithm_is_saved():
    case = ALGORITHMS["Federated"]
    model = case.make(case.network)
    model.arguments["algorithm"].gamma = 0.5
    fit(model, case.source(case.env, 0, 1)[0], root="run", max_steps=1)
    assert lrl.load_model(LAST).arguments["algorithm"].gamma == 0.5


@pytest.mark.parametrize("name", ALGORITHMS)
def test_arguments_stay_as_they_were_given_if_nothing_is_assigned(name):
    model = ALGORITHMS[name].make(lrl.MLP([8]))
    given = dict(model.arguments)
    model.take_over_attributes()
    assert model.arguments == given
