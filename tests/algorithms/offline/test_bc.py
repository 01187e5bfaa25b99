import functools

import numpy as np
import pytest
import torch

import lightning_rl as lrl


def follow(level, seen, generator):
    return 100 * seen[-1][1:]


def echo(level, seen, generator):
    """Act on the observation of two steps ago."""
    return 100 * seen[max(len(seen) - 3, 0)][1:]


def error_on(policy, episodes):
    errors = []
    for episode in episodes:
        policy.reset()
        errors += [policy(x) - action for x, action in zip(episode["observations"], episode["actions"], strict=False)]
    return np.abs(errors).mean()


def test_it_predicts_in_the_logs_units_from_a_checkpoint(logged, fit):
    log = logged(follow, episodes=70)
    trainer = fit(lrl.BC(), log[:60], 60)
    assert error_on(lrl.load_policy(trainer.checkpoint_callback.best_model_path), log[60:]) < 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "remembers"),
    [({}, False), ({"context_length": 3}, True), ({"actor": lrl.GRU(32), "context_length": 5}, True)],
)
def test_context_or_memory_recalls_an_earlier_observation(arguments, remembers, logged, fit):
    log, model = logged(echo, episodes=210), lrl.BC(**{"actor": lrl.MLP([32]), **arguments}, lr=0.02, batch_size=64)
    fit(model, log[:200], 200)
    error = error_on(model.policy(), log[200:])
    assert error < 6 if remembers else error > 15


@pytest.mark.parametrize("bounded", [True, False])
def test_cloning_the_best_tenth_beats_cloning_all(bounded, logged, valve, fit):
    def score(fraction):
        data = {"eval_env": functools.partial(valve, bounded=bounded), "top_fraction": fraction}
        return fit(lrl.BC(lrl.MLP([]), lr=0.1), logged(), 150, data).callback_metrics["eval/return"]

    returns = sorted(episode["rewards"].sum() for episode in logged())
    assert score(1.0) == pytest.approx(np.mean(returns), abs=0.3)
    assert score(0.1) == pytest.approx(np.mean(returns[-6:]), abs=0.2)


def test_the_deviation_fits_the_errors_without_changing_the_loss(logged, valve, fit):
    log = logged(lambda level, seen, generator: generator.normal(50, 10, 1), episodes=200)
    model = lrl.BC(lrl.MLP([]), lr=0.1)
    metrics = fit(model, log, 100, {"eval_env": valve, "validation_fraction": 0.3}).callback_metrics
    assert model.actor.log_std.exp().item() == pytest.approx(10 / 50, rel=0.15)
    assert metrics["loss/validation"] == pytest.approx((10 / 50) ** 2, rel=0.25)


@pytest.mark.parametrize("context_length", [1, 3])
def test_ppo_starts_from_its_weights(context_length, logged, valve, fit):
    log, clone = logged(follow), lrl.BC(lrl.MLP([16]), context_length)
    trainer = fit(clone, log, 20, {"eval_env": valve})
    ppo = lrl.PPO(actor=lrl.MLP([16])).build(lrl.RolloutDataModule(valve, frame_stack=context_length).spaces)
    ppo.load_weights(trainer.checkpoint_callback.best_model_path)
    ours, theirs = clone.policy(), ppo.policy()
    for observation in log[0]["observations"]:
        np.testing.assert_allclose(ours(observation), theirs(observation), rtol=1e-6)
    assert torch.equal(ppo.actors[0].log_std, clone.actor.log_std)
