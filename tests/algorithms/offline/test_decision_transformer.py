import functools
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_rl as lrl


def scrambled(model, source, **data):
    """Build a model whose predictions depend strongly on every token, and return it with a training batch."""
    module = lrl.TrajectoryDataModule(source, seed=0, **data)
    batch = next(module.batches(model.build(module.spaces), max_steps=1))
    with torch.no_grad():
        for weights in model.actor.transformer.parameters():
            weights.add_(0.2 * torch.randn_like(weights))
    return model.eval(), batch


@pytest.mark.slow
@pytest.mark.parametrize("delayed", [False, True])
def test_it_earns_each_return_that_it_is_asked_for(delayed, small_transformer, logged, valve, fit):
    model = small_transformer(target_returns=[4, 1], dropout=0)
    data = {"eval_env": valve, "delayed_rewards": delayed, "eval_episodes": 4, "reference_returns": [1, 5]}
    metrics = fit(model, logged(), 150, data).callback_metrics
    assert metrics["eval/return"] == metrics["eval/target_4/return"] == pytest.approx(4, abs=0.3)
    assert metrics["eval/target_1/return"] == pytest.approx(1, abs=0.3)
    assert metrics["eval/target_4/normalized_score"] == pytest.approx(25 * (metrics["eval/return"].item() - 1))
    assert (metrics["eval/target_1/length"], metrics["eval/target_1/length_std"]) == (5, 0)


def test_it_counts_discrete_rewards_down(small_transformer, logged, valve, fit):
    log = logged(lambda level, seen, generator: 1 + (generator.uniform() < level), episodes=200, discrete=True)
    data = {"eval_env": functools.partial(valve, discrete=True), "eval_episodes": 4}
    metrics = fit(small_transformer(target_returns=[5, 2, 0], dropout=0), log, 200, data).callback_metrics
    assert [metrics[f"eval/target_{target}/return"] for target in (5, 2, 0)] == [5, 2, 0]


@pytest.mark.slow
def test_without_an_env_it_acts_in_the_logs_units_and_outlives_its_episodes(small_transformer, logged, fit):
    log, model = logged(), small_transformer(dropout=0)
    trainer = fit(model, log, 400)
    returns = [log[index]["rewards"].sum() for index in trainer.datamodule.split[0]]
    assert model.target_returns == pytest.approx([max(returns), (max(returns) + min(returns)) / 2])

    policy, first = lrl.load_policy(trainer.checkpoint_callback.best_model_path), log[0]["observations"][0]
    assert policy(first) == pytest.approx(20 * max(returns), abs=10)
    policy.reset(target_return=1.5)
    assert policy(first) == pytest.approx(30, abs=6)
    assert all(0 <= policy(first, reward=0.3) <= 100 for _ in range(50))


@pytest.mark.parametrize(("delayed", "expected"), [(False, [15, 14, 12, 9, 5]), (True, [15] * 5)])
@pytest.mark.parametrize("context_length", [1, 3, 8])
def test_acting_sees_exactly_what_training_does(delayed, expected, context_length, small_transformer):
    generator, rewards = np.random.default_rng(0), [1.0, 2.0, 3.0, 4.0, 5.0]
    episode = {
        "observations": generator.normal(size=(5, 3)),
        "actions": generator.normal(size=(5, 2)),
        "rewards": rewards,
    }
    model, _ = scrambled(small_transformer(context_length=context_length), [episode], delayed_rewards=delayed)
    policy, seen = model.policy(), []
    policy.actors[0].embed_return.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].item()))
    actions = np.stack([policy(*step) for step in zip(episode["observations"], [None, *rewards], strict=False)])
    usual, fall = model.actor.usual_return.tolist()
    assert np.multiply(seen, model.actor.return_scale.item()) + usual - fall * np.arange(5) == pytest.approx(expected)

    # The episode as the policy played it, in which each window must predict the action that was taken.
    played = lrl.TrajectoryDataModule([episode | {"actions": actions}], delayed_rewards=delayed, seed=0)
    played.adopt(model.spaces)
    batch = next(played.batches(model, max_steps=1))
    steps = batch["timestep"][:, -1, 0]
    assert set(steps.tolist()) == set(range(5))
    assert batch["return_to_go"][:, -1, 0].tolist() == [expected[step] for step in steps]
    torch.testing.assert_close(model.actor.distribution(batch).mode()[:, -1], batch["action"][:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("step", range(4))
def test_padding_later_tokens_and_the_present_action_do_not_leak(step, small_transformer, logged):
    model, batch = scrambled(small_transformer(context_length=4, num_heads=2), logged())
    real = batch["mask"][:, step, 0]
    assert real.any() and not batch["mask"].all()

    def predict(**changed):
        other = batch.clone()
        for key, where in changed.items():
            other[key] = torch.where(where, other[key] + 1, other[key])
        return model.actor.distribution(other).mode()[real, step]

    time, padding = torch.arange(4).view(1, 4, 1), ~batch["mask"]
    hidden = dict.fromkeys(["observation", "return_to_go", "timestep"], padding | (time > step))
    assert torch.equal(predict(**hidden, action=padding | (time >= step)), predict())
    for key in ("observation", "return_to_go"):
        assert not torch.equal(predict(**{key: time == step}), predict())
    assert step == 0 or not torch.equal(predict(action=time == step - 1), predict())


def test_padding_adds_nothing_to_the_loss(small_transformer, logged):
    model, batch = scrambled(small_transformer(), logged())
    errors = (model.actor.distribution(batch).mode() - batch["action"]).square()
    torch.testing.assert_close(model.loss(batch), errors[batch["mask"]].mean())


def test_a_new_episode_forgets_the_last(small_transformer, logged):
    model, _ = scrambled(small_transformer(), logged())
    step = {
        "observation": torch.full((2, 2), 1000.0),
        "is_init": torch.tensor([[True], [False]]),
        "previous_reward": torch.ones(2, 1),
        "target_return": torch.ones(2, 1),
    }
    clean, stale = (
        {name: torch.full((2, size), value) for name, size in model.actor.memory.items()} for value in (0.0, 2.0)
    )
    same = model.actor(step | clean, False)["action"] == model.actor(step | stale, False)["action"]
    assert same.ravel().tolist() == [True, False]


def test_a_target_beyond_what_similar_starts_achieved_is_warned_of(small_transformer, fit):
    def log(reward):
        starts = np.linspace(0, 10, 40)
        return [
            {"observations": np.full(3, x), "actions": np.full(3, x), "rewards": np.full(3, reward(number, x))}
            for number, x in enumerate(starts)
        ]

    with pytest.warns(UserWarning, match=r"% of the log's starts, the target return (30|29\.\d+) is far beyond"):
        trainer = fit(small_transformer(), log(lambda _, start: start), 1)
    policy = lrl.load_policy(trainer.checkpoint_callback.last_model_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is far beyond")
        policy([10.0])
        policy([0.0], reward=0.0)  # Only a start is judged.
        policy.reset(target_return=3)
        policy([0.0])
        model = small_transformer()
        fit(model, log(lambda number, _: number % 4), 1)  # Here the start does not decide the return.
        model.policy()([0.0])
    policy.reset()
    with pytest.warns(UserWarning, match=r"is far beyond 3\.\d+, about the best"):
        policy([0.0])


def paid_by_a_line(count, generator):
    """Episodes of uneven length, in which each step pays `2 + 3 * observation - action`."""
    episodes = [generator.uniform(-1, 1, (2, 3 + number % 4)) for number in range(count)]
    return [{"observations": seen, "actions": acted, "rewards": 2 + 3 * seen - acted} for seen, acted in episodes]


def test_spread_rewards_are_recovered_from_the_returns_alone_also_for_held_out_episodes(small_transformer):
    log = paid_by_a_line(30, np.random.default_rng(0))
    data, model = lrl.TrajectoryDataModule(log, delayed_rewards=True, seed=0), small_transformer(spread_rewards=True)
    batches = [next(data.batches(model.build(data.spaces), max_steps=1)), *data.validation_batches(model)]
    seen = np.concatenate([episode["observations"] for episode in log])
    dense = np.concatenate([episode["rewards"][::-1].cumsum()[::-1] for episode in log])
    assert len(batches) == 2 and np.count_nonzero(data.trajectories.rewards) == 30
    for batch in batches:
        rows = np.abs(batch["observation"].numpy() - seen).argmin(-1)
        np.testing.assert_allclose(batch["return_to_go"][..., 0], dense[rows], atol=1e-3)


def test_with_spread_rewards_a_loaded_policy_counts_down_by_itself(small_transformer, fit):
    model = small_transformer(spread_rewards=True, center_rewards=False)
    trainer = fit(model, paid_by_a_line(30, np.random.default_rng(0)), 2)
    policy, asked, expected = lrl.load_policy(trainer.checkpoint_callback.last_model_path), [], [9.0]
    actor = policy.actors[0]
    actor.embed_return.register_forward_hook(lambda _, x, __: asked.append((x[0] * actor.return_scale).item()))
    policy.reset(target_return=9)
    for seen in (0.5, -0.2, 0.9):
        expected.append(expected[-1] - (2 + 3 * seen - policy([seen], reward=100.0).item()))
    assert asked == pytest.approx(expected[:-1], abs=1e-3)


def test_the_deviation_of_the_loss_is_logged_beside_its_mean(small_transformer, logged, fit):
    losses = []
    keep = LambdaCallback(on_train_batch_end=lambda _, model, *__: losses.append(model.recorded["loss/total"].item()))
    metrics = fit(small_transformer(), logged(), 6, callbacks=[keep]).callback_metrics
    assert [metrics["loss/total"], metrics["loss/total_std"]] == pytest.approx([np.mean(losses), np.std(losses)])
