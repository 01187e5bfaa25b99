"""Learning and estimating from logs that a plain reading gets wrong."""

import json
import logging
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.datasets import read_trajectories
from lightning_rl.estimation import fqe
from lightning_rl.policy.graph import EnvUnits
from tests import toys

pytestmark = pytest.mark.filterwarnings("ignore:.*diverge")
SMALL = lrl.MLP([16])
QUICK = {"lr": 0.03, "schedule": "cosine", "tau": 0.2, "n_steps": 1}


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 120)


def train(model, log, steps=1, **arguments):
    data = lrl.TrajectoryDataModule(log, validation_fraction=0, updates_per_epoch=steps, seed=0, **arguments)
    toys.trainer(max_steps=steps).fit(model, data)
    return model


def paid_at_the_end():
    """Three steps. The last pays 1 for action 1."""
    time, actions = np.arange(300) % 3, np.random.default_rng(0).integers(2, size=300)
    return {"obs": np.eye(3)[time], "action": actions, "reward": (time == 2) * actions, "done": time == 2}


def always(action):
    return lambda seen: np.full(len(seen), action)


def test_the_estimate_counts_a_reward_on_the_last_step():
    best, worst = lrl.estimate({"paid": always(1), "unpaid": always(0)}, paid_at_the_end())
    assert (best.value, worst.value) == pytest.approx((1, 0), abs=0.02)


@pytest.mark.filterwarnings("ignore:Do not trust")
def test_a_time_limit_that_the_observation_does_not_show_ends_no_estimate_early():
    log = paid_at_the_end()
    assert lrl.estimate(always(1), log | {"obs": np.zeros(300), "reward": np.ones(300)}).value == pytest.approx(3)


def test_values_need_the_reward_on_the_last_step_and_imitation_does_not():
    with pytest.raises(lrl.UsageError, match="set episodes_end=True"):
        train(lrl.IQL(), paid_at_the_end())
    model = train(lrl.DQN(critic=SMALL, gamma=1.0, **QUICK), paid_at_the_end(), 150, episodes_end=True)
    assert model.value_of(np.eye(3)).ravel() == pytest.approx([1, 1, 1], abs=0.1)
    train(lrl.BC(actor=SMALL), paid_at_the_end())
    train(lrl.DecisionTransformer(hidden_size=8, num_layers=1), paid_at_the_end())


def test_a_lerobot_folder_keeps_its_last_reward(capsys):
    log = paid_at_the_end()
    table = pd.DataFrame({"observation.state": list(log["obs"]), "action": log["action"], "next.done": log["done"]})
    table[["episode_index", "frame_index", "next.reward"]] = np.c_[*np.divmod(np.arange(300), 3), log["reward"]]
    Path("robot/meta").mkdir(parents=True)
    Path("robot/meta/info.json").write_text("{}")
    Path("robot/data").mkdir()
    table.to_parquet("robot/data/file-000.parquet")
    with pytest.raises(lrl.UsageError, match="set episodes_end=True"):
        train(lrl.IQL(), "robot")
    assert main(["inspect", "robot", "--episodes_end", "true", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["terminal_episodes"] == 100


def shuffled():
    """A chain of three steps that pay 1, 2 and 3."""
    time = np.random.default_rng(0).permutation(300) % 3
    log = {"obs": np.eye(4)[time], "next_obs": np.eye(4)[time + 1], "reward": time + 1, "terminated": time == 2}
    return log | {"action": np.arange(300) % 2, "truncated": np.zeros(300)}


def test_one_step_values_are_learned_from_shuffled_rows():
    model = train(lrl.DQN(critic=SMALL, gamma=1.0, **QUICK), shuffled(), 150)
    assert model.value_of(np.eye(4)[:3]).ravel() == pytest.approx([6, 5, 3], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        lambda log: lrl.estimate(always(0), log),
        lambda log: train(lrl.DQN(n_steps=3), log),
        lambda log: train(lrl.IQL(actor=lrl.GRU(8)), log),
        lambda log: train(lrl.TD3BC(critic_penalty=1), log, discrete_actions=False),
        lambda log: train(lrl.DecisionTransformer(context_length=1), log),
        lambda log: train(lrl.BC(context_length=2), log),
        lambda log: train(lrl.BC(actor=lrl.GRU(8)), log),
        lambda log: train(lrl.BC(), log, top_fraction=0.5),
        lambda log: train(lrl.IQL(), log, delayed_rewards=True),
    ],
)
def test_what_needs_episodes_refuses_shuffled_rows(use):
    with pytest.raises(lrl.UsageError, match="single transitions"):
        use(shuffled())


def test_a_refusal_that_waited_for_a_checkpoint_does_not_change_the_reading():
    data = lrl.TrajectoryDataModule(shuffled(), top_fraction=0.5)
    for _ in range(2):
        with pytest.raises(lrl.UsageError, match="top_fraction"):
            toys.trainer(max_steps=1).fit(lrl.BC(), data)
    assert data.trajectories.shuffled


def with_masks():
    """Two steps. Action 1 pays 5 at the first and is illegal at the second, which looks the same and pays 1."""
    second = np.arange(200) % 2 == 1
    actions = np.where(second, 0, np.arange(200) // 2 % 2)
    log = {"obs": np.ones(200), "action": actions, "reward": np.where(actions, 5, 1), "terminated": second}
    return log | {"action_mask": np.c_[np.ones(200), ~second]}


def test_no_illegal_action_is_bootstrapped():
    """A third of the steps of action 0 go on, so Q(0) = 1 + Q(0) / 6 = 1.2. Then Q(1) = 5 + Q(0) / 2, and not 10."""
    model = train(lrl.DQN(critic=SMALL, gamma=0.5, batch_size=256, **QUICK), with_masks(), 200)
    assert model.value_of(np.ones((1, 1)), [1], [[1, 1]]) == pytest.approx(5.6, abs=0.25)


def test_imitation_and_the_estimate_use_the_masks():
    model = train(lrl.BC(actor=SMALL, lr=0.05), with_masks(), 60)
    chance = np.exp(model.log_prob_of(np.ones((1, 1)), [1], action_mask=[[1, 1]])).item()
    assert chance == pytest.approx(0.5, abs=0.08)  # Of all the steps it has a quarter.
    log = with_masks() | {"obs": np.arange(200) % 2}
    assert lrl.estimate(lambda seen, action_mask: action_mask[:, 1] * 1, log).value == pytest.approx(6, abs=0.1)
    del log["action_mask"]
    with pytest.raises(lrl.UsageError, match="Log the masks as action_mask"):
        lrl.estimate(model, log)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "output"), [("info", "log.pkl"), ("info", "log-v0"), ("observation", "log-v0")])
def test_collect_writes_the_masks_and_demonstrations_use_them(source, output):
    def data(**arguments):
        settings = {"env_kwargs": {"source": source, "n": 5}, "num_envs": 1, "total_frames": 12, "eval_episodes": 1}
        return lrl.RolloutDataModule(toys.OneLegal, **settings, **arguments)

    def learner():
        return lrl.DQN(critic=SMALL, prefill_frames=4, batch_size=16, n_steps=1)

    toys.trainer(default_root_dir="run").fit(learner(), data())
    assert (
        main(
            [
                "collect",
                "run/checkpoints/last.ckpt",
                "--output",
                output,
                "--episodes",
                "3",
                "--env",
                "tests.toys:OneLegal",
                "--env_kwargs",
                f"{{source: {source}, n: 5}}",
            ]
        )
        == 0
    )
    log = read_trajectories(output)
    np.testing.assert_array_equal(log.masks, np.eye(5)[log.actions])
    toys.trainer().fit(model := learner(), data(demonstrations=output))
    batch = model.experience.log.sample(100, np.random.default_rng(0))
    assert len(log.transition_rows()) == 12 and (batch["next", "action_mask"].sum(-1) == 1).all()
    with pytest.raises(lrl.UsageError, match="it has no masks, but the env does"):
        toys.trainer().fit(
            learner(), data(demonstrations=output, demonstration_options={"columns": {"action_mask": []}})
        )


def orders():
    stock = np.random.default_rng(0).integers(61, size=800)
    return pd.DataFrame({"obs": stock, "action": 60 - stock, "reward": 1.0, "episode": np.arange(800) // 10})


@pytest.mark.parametrize("algorithm", [lrl.BC, lrl.TD3BC])
def test_a_log_of_whole_orders_gives_whole_orders(algorithm, caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        model = train(algorithm(actor=SMALL), orders(), 2)
    assert "Its actions are whole numbers" in caplog.text
    assert not (model.policy()(np.linspace(0, 60, 9)[:, None]) % 1).any()
    space = model.spaces.groups[0].action
    assert space.continuous == (algorithm is lrl.TD3BC)
    assert not (EnvUnits(space)(torch.rand(9, 1)) % 1).any()


def test_weights_from_a_log_in_other_units_do_not_go_on_in_an_env(valve):
    def go_on(high):
        log = {"obs": np.ones((50, 2)), "action": np.linspace(0.5, high, 50), "reward": np.ones(50), "ep": np.zeros(50)}
        trainer = toys.trainer(max_steps=1)
        trainer.fit(lrl.BC(actor=SMALL), lrl.TrajectoryDataModule(log))
        trainer.save_checkpoint("bc.ckpt")
        with warnings.catch_warnings(action="ignore"):
            model = lrl.PPO(
                actor=SMALL, observation_scaling="running", initial_weights="bc.ckpt", rollout_steps=4, batch_size=4
            )
            toys.trainer().fit(model, lrl.RolloutDataModule(lambda: gym.Wrapper(valve()), 1, 4, eval_episodes=1))

    go_on(120)
    with pytest.raises(lrl.UsageError, match=r"mostly outside Box\(0, 100.*clip_actions=True"):
        go_on(1000)
