"""Replay algorithms on logs: IQL, TD3BC, demonstrations, and going on in an env."""

import json
import pickle
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.compile import inductor
from lightning_rl.functional.losses import advantage_weight, expectile_error
from tests import heating, runs, toys
from tests.compiling import as_traced

NET, TINY, LINEAR = lrl.MLP([32]), lrl.MLP([8]), lrl.MLP([])
QUICK = {"lr": 1e-2, "tau": 0.2, "batch_size": 64}
ROOM = heating.record(heating.thermostat(20.5), 30, noise=5)


def train(model, log, updates, data=None, **trainer):
    module = lrl.TrajectoryDataModule(log, **{"seed": 0, "updates_per_epoch": updates} | (data or {}))
    return runs.fit(model, module, max_steps=updates, **trainer)


def two_doors(continuous, scale):
    """Door 0 pays 1 at once. Door 1 leads to a room whose door 0 pays 3, but the log mostly takes door 1 there, for -1.

    So the best policy never shows in the mean, and the larger part of the log avoids it.
    """

    def episode(doors, rewards):
        actions = np.array(doors)[:, None] * 1.0 if continuous else np.array(doors)
        ends = np.arange(len(doors)) == len(doors) - 1
        return {
            "observations": np.eye(2)[: len(doors)],
            "actions": actions,
            "rewards": scale * np.array(rewards),
            "terminated": ends,
        }

    return [episode([0], [1.0])] * 12 + [episode([1, 1], [0, -1.0])] * 6 + [episode([1, 0], [0, 3.0])] * 3


@pytest.mark.parametrize(("continuous", "scale"), [(False, 1e-3), (True, 1e4)])
def test_iql_pieces_together_a_policy_that_the_log_rarely_shows_at_any_reward_scale(continuous, scale):
    data = {"discrete_actions": not continuous, "validation_fraction": 0}
    train(model := lrl.IQL(NET, NET, expectile=0.9, gamma=1, **QUICK), two_doors(continuous, scale), 150, data)
    assert np.ravel(model.policy()(np.eye(2))) == pytest.approx([1, 0], abs=0.2)
    # The 0.9 expectile of 3, -1, -1 is (0.9 * 3 - 0.2) / 1.1.
    assert model.value_of([1, 0], [1]) / scale == pytest.approx(2.5 / 1.1, abs=0.4)


@pytest.mark.parametrize(("alpha", "expected"), [(0, 0.5), (20, 0.8)])
def test_td3bc_moves_from_the_logs_mean_to_its_best_action(alpha, expected):
    ends = {"observations": np.zeros((1, 1)), "terminated": [True]}
    log = [ends | {"actions": [[x]], "rewards": [-50 * (x - 0.8) ** 2]} for x in np.linspace(0, 1, 41)]
    model = lrl.TD3BC(NET, NET, alpha, actor_interval=1, schedule="cosine", **QUICK)
    train(model, log, 200, {"validation_fraction": 0})
    assert model.policy()([0.0]) == pytest.approx(expected, abs=0.07)


def test_the_expectile_loss_and_the_weights_by_hand():
    assert_close(expectile_error(torch.ones(2), torch.tensor([3.0, 0.0]), 0.7), torch.tensor([2.8, 0.3]))
    assert_close(advantage_weight(torch.tensor([0, -0.5, 1e3]), 2, 100), torch.tensor([1, np.exp(-1), 100]).float())


def fixed_batch(model, weights):
    """Return a batch of a log with two steps, for linear networks that have these weights and biases."""
    log = {
        "observations": [[1.0], [2.0], [3.0]],
        "actions": [[-1.0], [1.0]],
        "rewards": [1.0, 2.0],
        "truncated": [0, 1],
    }
    data = lrl.TrajectoryDataModule([{key: np.array(x) for key, x in log.items()}], seed=0, discrete_actions=False)
    batch = next(data.batches(model.build(data.spaces), max_steps=1))
    for name, (*matrix, bias) in weights.items():
        model.get_submodule(f"{name}.tower.head").load_state_dict(
            {"weight": torch.tensor([matrix]), "bias": torch.tensor([bias])}
        )
    model.move_targets(1.0)
    return batch[[batch["observation"].flatten().tolist().index(seen) for seen in (1, 2)]]


PLAIN = {"gamma": 0.5, "observation_scaling": "none", "normalize_rewards": False}
CRITICS = {"critics.0.0": (1.0, 1.0, 0.0), "critics.0.1": (2.0, 0.0, -1.5)}  # They give 0, 3 and 0.5, 2.5.


def test_iqls_loss_by_hand():
    model = lrl.IQL(LINEAR, LINEAR, beta=2, max_weight=2.5, normalize_advantages=False, **PLAIN)
    model.loss(fixed_batch(model, CRITICS | {"state_value": (1.0, 9.0, 0.0), "actors.0": (0.0, 1.0)}))
    # The targets are 1 + 2 / 2 and 2 + 3 / 2, and the advantages 0 - 1 and 2.5 - 2.
    assert model.recorded["loss/critic"] == pytest.approx((4 + 0.25 + 2.25 + 1) / 2)
    assert model.recorded["loss/value"] == pytest.approx((0.3 * 1 + 0.7 * 0.25) / 2)
    constant = np.log(2 * np.pi) / 2
    assert model.recorded["loss/actor"] == pytest.approx((np.exp(-2) * (2 + constant) + 2.5 * constant) / 2)


def test_td3bcs_loss_with_rebracs_penalty_by_hand():
    model = lrl.TD3BC(LINEAR, LINEAR, alpha=2, critic_penalty=4, target_noise_std=0, **PLAIN)
    model.loss(fixed_batch(model, CRITICS | {"actors.0": (0.0, float(np.arctanh(0.5)))}))
    # The actor gives 0.5. The next values are 2.5 - 4 * 0.25 and, with no next action in the log, 3.5.
    assert model.recorded["loss/critic"] == pytest.approx((1.75**2 + 0.75**2 + 1.25**2 + 1.25**2) / 2, rel=1e-5)
    assert model.recorded["loss/actor"] == pytest.approx((2.25 + 0.25) / 2 - 2, rel=1e-5)


@pytest.mark.parametrize("algorithm", [lrl.DDPG, lrl.TD3, lrl.SAC, lrl.DQN, lrl.IQL, lrl.TD3BC])
def test_any_replay_algorithm_learns_from_a_log_and_those_that_diverge_say_so(algorithm):
    model, data = algorithm(critic=TINY, batch_size=8), {"discrete_actions": algorithm is lrl.DQN}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = train(model, two_doors(algorithm is not lrl.DQN, 1), 2, data)
    assert model.updates == 2 and trainer.callback_metrics["loss/validation"].isfinite()
    assert any("known to diverge" in str(x.message) for x in caught) == (algorithm not in (lrl.IQL, lrl.TD3BC))


def test_a_delayed_reward_is_learned_even_where_the_log_has_no_final_observation():
    log = [{"observations": np.arange(2.0), "actions": np.array([0.1, 0.7]), "rewards": np.array([1.0, 2.0])}] * 2
    data = lrl.TrajectoryDataModule(log, delayed_rewards=True)
    outcome = next(data.batches(lrl.IQL().build(data.spaces), max_steps=1))["next"]
    pairs = torch.cat([outcome["reward"], outcome["discount"] > 0], 1).unique(dim=0)
    assert pairs.tolist() == [[0, 1], [3, 0]]


def test_with_no_env_and_no_estimate_the_best_checkpoint_is_the_latest():
    train(lrl.IQL(TINY, TINY, **QUICK), ROOM, 20, {"updates_per_epoch": 5}, root="run")
    assert lrl.load_model(runs.BEST).updates == 20


def test_one_plain_module_serves_as_iqls_critics_and_value():
    train(model := lrl.IQL(TINY, nn.Sequential(nn.Linear(3, 4), nn.Tanh())), ROOM, 2)
    assert len({x.tower.body[0].weight.sum().item() for x in (*model.critics[0], model.state_value)}) == 3


def test_the_command_line_picks_the_data_from_its_flags(capfd):
    Path("log.pkl").write_bytes(pickle.dumps(ROOM))

    def fit(words):
        capfd.readouterr()
        assert main(["fit", *words.split(), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    assert fit("--model SAC --data.source log.pkl --trainer.max_steps 1")["frames"] == 0
    first = fit("--model IQL --data.source log.pkl --trainer.max_steps 1")["last"]
    online = "--data.env tests.heating.Room --data.total_frames 4 --data.eval_episodes 1 --data.frames_per_epoch 4"
    assert fit(f"--model IQL --model.initial_weights {first} {online} --data.demonstrations log.pkl")["frames"] == 4


def offline_then_online(algorithm, **arguments):
    train(lrl.BC(TINY, batch_size=8), ROOM, 1, {"eval_env": heating.Room, "eval_episodes": 1}, root="clone")
    weights = {"initial_weights": "clone/checkpoints/last.ckpt", "observation_scaling": "running"}
    return partial(runs.replaying, algorithm, **weights | {"handover_updates": 20} | arguments)


def room(**arguments):
    return runs.data(heating.Room, env_kwargs={"steps": 7}, **arguments)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:compile=True is ignored")
@pytest.mark.parametrize("name", ["IQL", "TD3BC", "handover"])
def test_a_compiled_update_is_the_eager_one(name, monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    if name == "handover":
        make = offline_then_online(lrl.DDPG)
        runs.fit(eager := make(), room())
        runs.fit(fast := make(compile=True), room())
    else:
        make = partial(getattr(lrl, name), TINY, TINY, batch_size=8, **{"critic_penalty": 1} if name == "TD3BC" else {})
        train(eager := make(), ROOM, 6)
        train(fast := make(compile=True), ROOM, 6)
    assert_close(fast.state_dict(), eager.state_dict(), atol=2e-5, rtol=1e-4)


def test_demonstrations_fill_their_share_with_the_rewards_and_stacks_that_training_sees():
    log = [own | {"rewards": np.full(24, 7.0)} for own in ROOM[:2]]
    data = room(demonstrations=log, demonstration_share=0.25, reward_scale=10, frame_stack=2)
    batch = next(data.batches(runs.replaying(lrl.SAC, batch_size=16).build(data.spaces)))
    assert (batch["next", "reward"] == 70).sum() == 4 and batch["observation"].shape == (16, 2, 2)
    assert data.describe()["init_args"]["demonstrations"] == {"not_saved": "builtins.list"}


def test_demonstrations_teach_what_exploring_never_finds():
    class Lock(toys.Counting):
        """Pays only for the action 17 of 400."""

        action_space = type(toys.Counting.action_space)(400)

        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, float(action == 17), *rest

    shown = heating.record(lambda _: 17, 3, env=Lock(1))
    make = partial(lrl.DQN, TINY, lr=1e-2, batch_size=16, updates_per_frame=1)
    scores = [toys.score(make(), partial(Lock, 1), 60, eval_episodes=1, demonstrations=x) for x in (None, shown)]
    assert scores == [0, 1]


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (runs.ppo, {}, "no replay to mix"),
        (runs.replaying, {"demonstration_share": 1}, "below 1"),
        (runs.replaying, {"demonstrations": two_doors(True, 1), "env": "Pendulum-v1", "env_kwargs": {}}, "of shape"),
        (runs.replaying, {"demonstration_options": {"colums": {}}}, "columns"),
    ],
)
def test_demonstrations_that_cannot_serve_are_refused(model, arguments, cause):
    with pytest.raises(lrl.UsageError, match=cause):
        runs.fit(model(), runs.data(**{"demonstrations": ROOM} | arguments))


@pytest.mark.filterwarnings("error:The log's priorities", "error:The replay", "error:The data is not")
def test_a_handover_with_prioritized_demonstrations_resumes_exactly():
    make = offline_then_online(lrl.TD3, prioritized=True)
    runs.fit(whole := make(), room(demonstrations=ROOM))
    with pytest.raises(SystemExit):
        runs.fit(make(), room(demonstrations=ROOM), root="run", callbacks=[runs.At(1, 1)])
    runs.fit(resumed := make(), room(demonstrations=ROOM), runs.LAST, root="run")
    assert toys.same_weights(resumed, whole)


@pytest.mark.slow
def test_td3_goes_on_from_a_clone_without_the_collapse_that_it_has_with_no_handover():
    train(clone := lrl.BC(NET, lr=1e-2), ROOM, 100, {"eval_env": heating.Room}, root="run")
    offline, lowest = heating.true_return(clone.policy(), 5), {}
    for updates in (0, 1500):
        model = lrl.TD3(
            NET,
            NET,
            lr=3e-3,
            observation_scaling="running",
            initial_weights=runs.LAST,
            handover_updates=updates,
            batch_size=32,
        )
        watch = runs.Watch(
            lambda _, model, __: heating.true_return(model.policy(), 5) if model.updates % 40 == 0 else 0
        )
        runs.fit(
            model,
            lrl.RolloutDataModule(heating.Room, 1, 320, 0, frames_per_epoch=320, eval_episodes=1),
            callbacks=[watch],
        )
        lowest[updates] = min(watch.seen)
    assert lowest[0] < 2 * offline and lowest[1500] > 1.2 * offline


@pytest.mark.parametrize(("first", "second"), [(lrl.IQL, lrl.IQL), (lrl.IQL, lrl.SAC), (lrl.TD3BC, lrl.TD3)])
def test_actions_and_values_carry_over_into_an_env(first, second):
    """IQL's are even restated from the log's range of actions to the env's bounds."""
    data = {"eval_env": heating.Room, "eval_episodes": 1} if first is lrl.TD3BC else {}
    log = [own | {"actions": own["actions"].clip(30, 55)} for own in ROOM]
    train(offline := first(TINY, TINY, lr=1e-2), log, 3, data, root="run")
    online = second(TINY, TINY, observation_scaling="running").build(room().spaces)
    online.load_weights(runs.LAST)
    seen, actions = log[0]["observations"][:-1], log[0]["actions"]
    np.testing.assert_allclose(online.policy()(seen), offline.policy()(seen), rtol=1e-4)
    np.testing.assert_allclose(online.value_of(seen, actions), offline.value_of(seen, actions), atol=1e-4)


def test_the_same_model_goes_on_in_an_env_and_fills_its_replay_with_its_own_policy():
    model = runs.replaying(lrl.TD3BC, noise_std=0.0)
    train(model, ROOM, 2, {"eval_env": heating.Room, "eval_episodes": 1})
    before = model.policy()
    runs.fit(model, room())
    rows = model.experience.replay.storage[:8]
    np.testing.assert_allclose(50 + 50 * rows["action"], before(rows["observation"].numpy()), rtol=1e-4)
