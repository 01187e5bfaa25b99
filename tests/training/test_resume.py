"""Going on from a checkpoint. `tests/test_contract.py` shows that it is exact for every algorithm."""

import itertools
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.results.runs import read_scalars
from tests import toys
from tests.processes import on_ranks
from tests.runs import BEST, LAST, At, CrashError, Watch, crash, data, fit, ppo, replaying

SPREAD = {"env": "mpe2/simple_spread_v4", "env_kwargs": {"max_cycles": 7}}


def stopped(model, module=None, ckpt_path=None, at=(1, 1), **arguments):
    with pytest.raises(SystemExit):
        fit(model, module, ckpt_path, root="run", callbacks=[At(*at), *arguments.pop("callbacks", ())], **arguments)


def test_resuming_twice_restarts_no_schedule():
    def look(trainer, model, batch):
        target = sum(weights.sum() for weights in model.targets.parameters())
        return model.actors[0].epsilon.item(), trainer.optimizers[0].param_groups[0]["lr"], target.item()

    def dqn():
        return replaying(lrl.DQN, schedule="linear", warmup=0.3, epsilon_frames=50, target_interval=5)

    whole, pieces = Watch(look), Watch(look)
    fit(dqn(), data(toys.Match), callbacks=[whole])
    stopped(dqn(), data(toys.Match), callbacks=[pieces])
    stopped(dqn(), data(toys.Match), LAST, at=(2, 2), callbacks=[pieces])
    fit(dqn(), data(toys.Match), LAST, callbacks=[pieces])
    assert pieces.seen == whole.seen and all(len(set(column)) >= 5 for column in zip(*whole.seen, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Hopper-v5", "env_kwargs": {}},
        {"env": "CartPole-v1", "env_kwargs": {}, "frame_stack": 3, "action_repeat": 2, "seed": None},
        {"env": "Pendulum-v1", "env_kwargs": {}, "max_episode_steps": 5, "stepping": "subprocess"},
        {"env": toys.Shifts, "env_kwargs": {}},
        {"env": toys.Lamp, "env_kwargs": {}},
        SPREAD,
    ],
    ids=lambda settings: getattr(settings["env"], "__name__", settings["env"]),
)
@pytest.mark.filterwarnings("error:The episodes in progress")
def test_episodes_in_progress_go_on_in_every_kind_of_env(settings):
    algorithm = lrl.MAPPO if data(**settings).spaces.multi_agent else lrl.PPO
    whole, first, resumed = (algorithm(**ppo(rollout_steps=3, batch_size=3).arguments) for _ in range(3))
    torch.manual_seed(1)
    fit(whole, data(**settings))
    torch.manual_seed(1)
    stopped(first, data(**settings))
    fit(resumed, data(**settings), LAST)
    assert toys.same_weights(resumed, whole)


def test_an_env_that_ignores_its_seed_starts_new_episodes_and_says_so_once():
    class Unseeded(toys.Aim):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(seeds))

    seeds, model = itertools.count(), ppo()
    stopped(ppo(), data(Unseeded))
    with pytest.warns(UserWarning) as caught:
        fit(model, data(Unseeded), LAST)
    assert sum("new ones start" in str(each.message) for each in caught) == 1
    assert (model.frames, model.updates) == (72, 36)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:500])])
@pytest.mark.parametrize("prioritized", [False, True])
def test_a_missing_replay_is_refilled_before_training_goes_on(harm, prioritized):
    stopped(replaying(prioritized=prioritized))
    harm(next(LAST.parent.glob("last.replay-*")))
    watch = Watch(lambda trainer, model, batch: model.frames)
    with pytest.warns(UserWarning, match="refilled with 16 frames"):
        fit(replaying(prioritized=prioritized), ckpt_path=LAST, callbacks=[watch])
    assert watch.seen == [56] * 4 + [64] * 4 + [72] * 4  # It was stopped at 32.


def test_the_curves_go_on_in_the_same_folder_without_what_came_after_the_checkpoint():
    def curves(root):
        return {name: x for name, x in read_scalars(list(Path(root).glob("events.*"))).items() if "time/" not in name}

    logging = {"logger": True, "log_every_n_steps": 4}
    fit(ppo(), root="whole", **logging)
    with pytest.raises(CrashError):
        fit(ppo(), root="run", callbacks=[At(1, 9, crash)], **logging)
    assert max(curves("run")["loss/total"]) == 40 > lrl.load_model(LAST).frames
    fit(ppo(), ckpt_path=LAST, root="run", **logging)
    assert curves("run") == curves("whole") and not list(Path("run").glob("version_*"))


def test_the_best_checkpoint_outlasts_a_resume():
    fit(ppo(), data(toys.Counting), root="run", max_epochs=1)
    fit(ppo(), data(toys.Counting), LAST, root="run")
    assert (lrl.load_model(BEST).frames, lrl.load_model(LAST).frames) == (24, 72)


def test_a_complete_run_trains_no_further_until_its_total_is_raised():
    whole, again, longer = (ppo(schedule="constant") for _ in range(3))
    fit(ppo(schedule="constant"), root="run")
    fit(again, ckpt_path=LAST, root="run")
    fit(longer, data(total_frames=96), LAST, root="run")
    fit(whole, data(total_frames=96))
    assert again.updates == 36 and toys.same_weights(longer, whole)


def test_new_arguments_win_over_the_saved_optimiser():
    stopped(replaying())
    fitter = fit(replaying(lr=0.25, weight_decay=0.125, noise="ou"), ckpt_path=LAST, max_steps=15)
    assert {(group["lr"], group["weight_decay"]) for group in fitter.optimizers[0].param_groups} == {(0.25, 0.125)}


@pytest.mark.parametrize(
    ("before", "after", "env", "message"),
    [
        (ppo, lambda: ppo(actor=lrl.MLP([8], "gelu")), toys.Aim, "^actor cannot change"),
        (ppo, lambda: ppo(normalize_rewards=False), toys.Aim, "^normalize_rewards cannot change"),
        (ppo, replaying, toys.Aim, "is of lightning_rl.PPO, not lightning_rl.DDPG"),
        (ppo, ppo, toys.Match, "The checkpoint has .* but the data has"),
        (replaying, lambda: replaying(replay_size=300), toys.Aim, "^replay_size cannot change"),
        (lambda: replaying(lrl.SAC), lambda: replaying(lrl.SAC, learn_temperature=False), toys.Aim, "^learn_temp"),
    ],
)
def test_what_cannot_change_is_refused_by_name(before, after, env, message):
    fit(before(), root="run", max_steps=1)
    with pytest.raises(lrl.UsageError, match=message):
        fit(after(), data(env), LAST)


@pytest.mark.parametrize(("before", "after"), [(1e-5, None), (None, 1e-5)])
def test_the_memorys_own_rate_can_change_but_cannot_come_or_go(before, after):
    make = partial(replaying, lrl.TD3, critic=lrl.GRU(4), schedule="constant")
    fit(make(critic_memory_lr=before), root="run", max_steps=1)
    with pytest.raises(lrl.UsageError, match=r"^critic_memory_lr cannot be turned on or off"):
        fit(make(critic_memory_lr=after), ckpt_path=LAST)
    fitter = fit(make(critic_memory_lr=before and 0.25), ckpt_path=LAST, max_steps=2)
    rates = {group["name"]: group["lr"] for group in fitter.optimizers[0].param_groups}
    assert rates.get("critic_memory") == (before and 0.25)


@pytest.mark.parametrize("frozen", [(), (1,), (0, 1)])
def test_no_weight_gets_the_optimisers_state_of_another(frozen):
    """Freezing the second layer in place of the first leaves the same number of weights, of the same shapes."""
    fit(replaying(actor=toys.two_layers(3, frozen=(0,))), data("Pendulum-v1", env_kwargs={}), root="run", max_steps=1)
    with pytest.raises(lrl.UsageError, match=r"^Which weights are frozen cannot change"):
        fit(replaying(actor=toys.two_layers(3, frozen)), data("Pendulum-v1", env_kwargs={}), LAST)
    model = replaying(actor=toys.two_layers(3, frozen=(0,)))
    fit(model, data("Pendulum-v1", env_kwargs={}), LAST, max_steps=2)
    assert model.updates == 2


def test_a_checkpoint_of_weights_alone_is_refused_with_the_way_out():
    fit(ppo(), max_steps=1).save_checkpoint("weights.ckpt", weights_only=True)
    with pytest.raises(lrl.UsageError, match=r"weights only.*initial_weights"):
        fit(ppo(), ckpt_path="weights.ckpt")


def resume_on(devices, root, total_frames):
    model, watch = replaying(schedule="linear"), Watch(lambda trainer, model, batch: (model.updates, model.frames))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, data(total_frames=total_frames), LAST, root=root, devices=devices, callbacks=[watch])
    said = [str(each.message) for each in caught if "lightning_rl" in each.filename]
    return watch.seen[0], toys.same_weights(model, lrl.load_model(LAST)), said


@pytest.mark.slow
def test_resuming_on_more_and_then_fewer_devices_works_and_says_what_is_not_exact():
    stopped(replaying(schedule="linear"))  # At 32 frames and 6 updates.
    statuses, (first, second) = on_ranks(resume_on, 2, "run", 96)
    assert statuses == [0, 0] and first[:2] == second[:2] == ((6, 48), True) and second[2] == []
    assert len(first[2]) == 1 and "(1, 2, 0) and now has (2, 2, 0)" in first[2][0]
    assert len(list(LAST.parent.glob("last.replay-*"))) == 2
    start, saved, (said,) = resume_on(1, "run", 120)
    assert (start, saved) == ((22, 104), True) and "start afresh" in said
    assert len(list(LAST.parent.glob("last.replay-*"))) == 1


def test_initial_weights_start_a_new_run_from_another_runs_weights():
    source, model = replaying(), replaying(initial_weights=str(LAST))
    fit(source, root="run")
    watch = Watch(lambda trainer, model, batch: (model.updates, model.frames, len(trainer.optimizers[0].state)))
    same = Watch(lambda _, model, batch: toys.same_weights(model.critics, source.critics))
    fit(model, callbacks=[watch, same], max_steps=2)
    assert watch.seen[0] == (0, 24, 0) and same.seen == [True, False]


@pytest.fixture
def cloned():
    """Train BC to hit `Aim`'s goals, which lie far from 0, and return its score."""
    goals = np.random.default_rng(0).uniform(-0.7, 0.7, (500, 2)).astype(np.float32)
    actions = np.float32([4, -0.05]) + goals * np.float32([2, 0.05])
    log = {"observations": goals + 50, "actions": actions, "rewards": np.zeros(500), "terminals": np.ones(500, bool)}
    settings = {"eval_env_kwargs": {"offset": 50}, "seed": 0, "updates_per_epoch": 150}
    model, module = lrl.BC(lrl.MLP([16]), lr=0.02, batch_size=32), lrl.TrajectoryDataModule(log, toys.Aim, **settings)
    return fit(model, module, root="run", max_steps=150).callback_metrics["eval/return"]


def test_ppo_starts_from_a_bc_checkpoint(cloned):
    def score(**arguments):
        model = ppo(actor=lrl.MLP([16]), lr=1e-5, **arguments)
        return fit(model, data(env_kwargs={"offset": 50}, eval_episodes=10)).callback_metrics["eval/return"]

    assert cloned > -0.02 and score(initial_weights=str(LAST)) > -0.02 and score() < -0.1
    for actor, message in ((lrl.MLP([9]), r"\(16,\) there and \(9,\) here"), (lrl.MLP([16], "tanh"), "ReLU .* Tanh")):
        with pytest.raises(lrl.UsageError, match=message):
            fit(ppo(actor=actor, initial_weights=str(LAST)), data(env_kwargs={"offset": 50}))


def test_an_episode_too_long_to_play_again_starts_afresh(monkeypatch):
    monkeypatch.setattr("lightning_rl.envs.history.LONGEST_EPISODE", 10)
    endless, model = {"env": lambda: gym.make("Pendulum-v1"), "env_kwargs": {}, "eval_max_episode_steps": 2}, ppo()
    stopped(ppo(), data(**endless))
    with pytest.warns(UserWarning, match="new ones start"):
        fit(model, data(**endless), LAST)
    assert model.frames == 72
