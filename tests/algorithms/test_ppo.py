from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.distributions import Independent, Normal
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

import lightning_rl as lrl
from lightning_rl.data.learner import Run
from tests.data.rollouts import collector
from tests.toys import Aim, Counting, Lamp, Match, OneLegal, Recall, first_batch, score, trainer

RAW = {"observation_scaling": "none", "normalize_rewards": False}


@pytest.mark.slow
def test_the_defaults_solve_cartpole():
    stop = EarlyStopping("eval/return", mode="max", patience=99, stopping_threshold=475)
    assert (
        score(lrl.PPO(), "CartPole-v1", 100_000, {"callbacks": [stop]}, frames_per_epoch=None, eval_episodes=10) >= 475
    )


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["normal", "beta"])
def test_continuous_policies_learn_within_uneven_bounds(distribution):
    assert score(lrl.PPO(distribution=distribution, rollout_steps=32, lr=2e-3, initial_std=0.3), Aim, 2500) > -0.05


@pytest.mark.slow
@pytest.mark.parametrize("env", [Match, Lamp, partial(Lamp, channels_first=True)])
def test_categorical_policies_learn_with_offsets_images_and_several_choices(env):
    assert score(lrl.PPO(rollout_steps=32, lr=1e-3), env, 1500) == 1


def test_only_legal_actions_are_sampled_and_evaluated():
    assert score(lrl.PPO(rollout_steps=8, update_epochs=2), OneLegal, 128) == 4


@pytest.mark.slow
@pytest.mark.parametrize("network", [lrl.GRU(16), lrl.LSTM(16), lrl.MLP()])
def test_only_memory_solves_a_task_that_needs_it(network):
    found = score(
        lrl.PPO(network, network, rollout_steps=24, lr=5e-3, update_epochs=4), Recall, 2500, eval_episodes=100
    )
    assert found < 0.65 if isinstance(network, lrl.MLP) else found == 1


@pytest.mark.parametrize(("truncate", "target"), [(True, 10), (False, 1)])
def test_a_time_limit_is_not_an_ending(truncate, target):
    env = partial(Counting, 1, truncate)
    model = lrl.PPO(critic=lrl.MLP([]), gamma=0.9, **RAW).build(lrl.RolloutDataModule(env).spaces)
    model.critics[0].tower.head.weight.data.fill_(10)  # The final observation is 1, and the next episode's is 0.
    assert_close(first_batch(model, env)["value_target"], torch.full((64, 1), float(target)))


@pytest.mark.parametrize("value_clip_range", [None, 0.05])
def test_the_loss_agrees_with_torchrl(value_clip_range):
    model = lrl.PPO(
        entropy_weight=0.03, critic_weight=0.7, value_clip_range=value_clip_range, normalize_advantages=False, **RAW
    )
    batch = first_batch(model, partial(Aim, length=5))
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    actor, critic = model.actors[0], model.critics[0].tower

    def policy(seen):
        mean = actor.tower.head(actor.tower.body(seen))
        return mean, actor.log_std.exp().expand_as(mean)

    theirs = ClipPPOLoss(
        ProbabilisticActor(
            TensorDictModule(policy, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            distribution_class=lambda loc, scale: Independent(Normal(loc, scale), 1),
            return_log_prob=True,
        ),
        TensorDictModule(lambda seen: critic.head(critic.body(seen)), ["observation"], ["state_value"]),
        entropy_coeff=0.03,
        critic_coeff=0.7,
        loss_critic_type="l2",
        clip_value=value_clip_range,
        functional=False,
    )
    given = batch.select("observation", "action", "advantage", "value_target")
    given.update({"action_log_prob": batch["log_prob"][:, 0], "state_value": batch["value"]})
    parts = theirs(given)
    assert_close(model.loss(batch), parts["loss_objective"] + parts["loss_critic"] + parts["loss_entropy"])
    assert 0 < model.recorded["train/clip_fraction"] == parts["clip_fraction"]


@pytest.mark.parametrize("kind", [lrl.GRU, lrl.LSTM])
def test_chunks_from_stored_states_give_the_policy_and_values_of_unbroken_episodes(kind):
    env = partial(Aim, length=7)
    model = lrl.PPO(kind(8, 2), kind(8, 2), sequence_length=4, **RAW).build(lrl.RolloutDataModule(env).spaces)
    model.actors[0].tower.head.weight.data.normal_()
    model.run, source = Run(num_envs=3), collector(env, num_envs=3, steps=10, actor=lambda group: model.actors[0])
    rollouts = [source.collect() for _ in range(2)]
    whole = torch.cat(rollouts, 1).set("critic_state", torch.zeros(3, 20, model.critics[0].tower.state_size))
    (inputs,) = model.actors.encode(whole)
    log_prob = model.actors[0].distribution(inputs, whole).log_prob(whole["action"])[:, 10:]
    value = model.critics[0](inputs, whole)[:, 10:]
    experience = [model.prepare(each) for each in rollouts][1]
    mask = experience["mask"]
    assert experience.shape == (9, 4) and mask.sum() == 30
    assert_close(experience["log_prob"][mask], log_prob.flatten())
    assert_close(model.critics[0](model.actors.encode(experience)[0], experience)[mask], value.flatten())
    assert_close(experience["value"][mask], value.flatten())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("network", [lrl.MLP(), lrl.GRU(16, 2, before=lrl.MLP([16]))])
def test_the_ratio_is_one_before_the_first_update(precision, network):
    env = partial(Aim, offset=5, length=7)
    model = lrl.PPO(network, network, initial_std=0.03, rollout_steps=64).build(lrl.RolloutDataModule(env).spaces)
    model.actors[0].tower.head.weight.data.normal_(std=0.3)
    fitter = trainer(precision=precision, max_steps=1)
    fitter.fit(model, lrl.RolloutDataModule(env, num_envs=3, seed=0))
    assert fitter.callback_metrics["train/kl"] < 1e-7 and fitter.callback_metrics["train/clip_fraction"] == 0


def test_bf16_learns():
    assert score(lrl.PPO(rollout_steps=32), Match, 1000, {"precision": "bf16-mixed"}) == 1


@pytest.mark.parametrize("batch_size", [64, 1])
def test_every_frame_is_used_and_no_minibatch_spoils_the_weights(batch_size):
    model = lrl.PPO(rollout_steps=65, batch_size=batch_size, update_epochs=1)
    score(model, Aim, 65, num_envs=1)
    assert model.updates == 65 // batch_size and all(weights.isfinite().all() for weights in model.parameters())
    experience = TensorDict({"is_init": torch.arange(65)}, [65])
    assert sorted(torch.cat([batch["is_init"] for batch in model.batches(experience)]).tolist()) == list(range(65))


def test_a_plain_loop_learns_without_a_trainer():
    data = lrl.RolloutDataModule(Match, total_frames=1000, seed=0)
    model = lrl.PPO(rollout_steps=32).build(data.spaces)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in data.batches(model):
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
    assert model.frames == 1024 and [model.policy()(cue) for cue in (2, 3, 4)] == [-1, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ({"gamma": 1.5}, Aim, "gamma must be a finite number from 0 to 1, not 1.5"),
        ({"lr": -1}, Aim, "lr must be a number above 0"),
        ({"learning_rate": 1}, Aim, "PPO has no argument 'learning_rate'"),
        (
            {"batch_size": 512, "rollout_steps": 4},
            Aim,
            r"batch_size \(512\) is larger than the rollout \(8 envs x 4 steps\)",
        ),
        (
            {"distribution": "beta"},
            partial(Aim, high=(9, torch.inf)),
            "needs finite action bounds.*distribution='normal'",
        ),
        ({"distribution": "beta"}, Match, "does not fit actions of Discrete"),
        ({}, "mpe2/simple_spread_v4", "Use MAPPO"),
    ],
)
def test_bad_input_is_refused_before_training(arguments, env, message):
    with pytest.raises(lrl.UsageError, match=message):
        trainer().fit(lrl.PPO(**arguments), lrl.RolloutDataModule(env, total_frames=100))
