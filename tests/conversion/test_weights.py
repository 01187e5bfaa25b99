"""A converted model acts, explores and values as the saved one did."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import special, stats
from torch import nn

import lightning_rl as lrl
from lightning_rl.networks.feedforward import ACTIVATIONS
from tests import toys
from tests.conversion.sb3_files import MODULES, VECTOR, Attributes, Normalizer, Peer, Task, observations

pytestmark = pytest.mark.filterwarnings("ignore:model.zip")

PARTS = {
    "switches": spaces.MultiBinary(3),
    "speed": spaces.Box(-np.inf, np.inf, (2,)),
    "gear": spaces.Discrete(4),
    "grid": spaces.Box(-30, 50, (2, 2)),
    "dials": spaces.MultiDiscrete([2, 3]),
    "angle": spaces.Box(-np.inf, np.inf, (1,)),
}


def mixed(keys=tuple(PARTS)):
    return spaces.Dict([(key, PARTS[key]) for key in keys])


def converted(peer, normalizer=None, **arguments):
    """Check the actions and values at observations of which some lie far out, and return the model."""
    lrl.convert(peer.save(), **{"env": peer.env, "normalizer": normalizer and normalizer.save()} | arguments)
    raw = observations(peer.observation, spread=1 if normalizer is None else 12)
    seen = raw if normalizer is None else normalizer(raw)
    expected = peer.predict(seen)
    assert len(np.unique(peer.outputs(seen), axis=0)) > 1
    np.testing.assert_allclose(lrl.load_policy("model.ckpt")(raw), expected, rtol=0, atol=1e-5)
    model = lrl.load_model("model.ckpt")
    unit = math.sqrt(16 + normalizer.epsilon) if normalizer and normalizer.norm_reward else 1
    np.testing.assert_allclose(model.value_of(raw), unit * peer.value(seen), rtol=1e-5, atol=2e-5)
    return model


@pytest.mark.parametrize("normalizer", [None, Normalizer()], ids=["plain", "normalised"])
@pytest.mark.parametrize("algorithm", MODULES)
def test_each_algorithm_keeps_its_actions_and_values(algorithm, normalizer):
    model = converted(Peer(algorithm), normalizer)
    assert type(model).__name__ == algorithm.replace("A2C", "PPO")
    assert model.arguments["observation_scaling"] == ("running" if normalizer else "none")
    assert model.arguments["normalize_rewards"] == bool(normalizer)
    if model.off_policy:
        source = model.actors[0].tower if algorithm == "DQN" else model.q_critics[0]
        assert toys.same_weights(model.target_of(source), source)


@pytest.mark.parametrize("activation", ACTIVATIONS.values())
def test_every_activation(activation):
    peer = Peer("TD3", activation_fn=activation)
    for part in peer.parts.values():
        part[0].weight.data *= 5  # Some activations differ only far from 0.
    converted(peer, env=None)


@pytest.mark.parametrize(
    "options",
    [{"shared": (7, 6)}, {"shared": (7,), "sizes": ()}, {"sizes": ()}, {"shared": (4,), "activation_fn": nn.PReLU}],
)
def test_shared_layers_and_none_at_all(options):
    converted(Peer(**options))


@pytest.mark.parametrize("with_env", [True, False])
@pytest.mark.parametrize(
    "observation", [spaces.Discrete(5), PARTS["dials"], PARTS["switches"], PARTS["grid"], mixed()], ids=str
)
def test_every_kind_of_observation(observation, with_env):
    converted(Peer("SAC", observation), **{} if with_env else {"env": None})


def test_an_env_may_list_the_parts_in_another_order():
    converted(Peer("PPO", mixed()), env=lambda: Task(mixed(sorted(PARTS))))


@pytest.mark.parametrize("action", [spaces.Discrete(4), spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(3)], ids=str)
def test_every_kind_of_choice_keeps_its_probabilities(action):
    peer = Peer("A2C", action=action)
    peer.parts["action_net"].bias.data.zero_()
    seen = observations(VECTOR)
    logits, actions = peer.outputs(seen), peer.predict(seen)
    assert len(np.unique(actions, axis=0)) > 1
    if isinstance(action, spaces.MultiBinary):
        expected = special.log_expit(np.abs(logits)).sum(1)
    else:
        expected = sum(special.log_softmax(x, 1).max(1) for x in np.split(logits, [3] if action.shape else [], 1))
    np.testing.assert_allclose(converted(peer).log_prob_of(seen, actions), expected, atol=1e-5)


def test_an_action_of_several_axes():
    converted(Peer(action=spaces.Box(-0.1, np.float32([[0.2, 0.3], [0.4, 0.5]]))))


def test_ppo_explores_as_widely_in_the_env_s_units():
    peer = Peer(action=spaces.Box(np.float32([-3, -2]), np.float32([5, 2])))
    converted(peer)
    same = np.zeros((4000, 3), np.float32)
    drawn = lrl.load_policy("model.ckpt", deterministic=False)(same)
    np.testing.assert_allclose(drawn.std(0), peer.extra["log_std"].exp(), rtol=0.05)


def test_sac_keeps_its_deviations_and_their_upper_limit():
    peer = Peer("SAC", action=spaces.Box(-1, 1, (2,)))
    peer.parts["actor.log_std"].bias.data = torch.tensor([-1.0, 6.0])
    seen = observations(VECTOR)
    deviation = np.exp(peer.run(seen, "actor.latent_pi", "actor.log_std").clip(-20, 2))
    actions = np.full((len(seen), 2), 0.3)
    expected = (stats.norm.logpdf(np.arctanh(actions), peer.outputs(seen), deviation) - np.log(1 - 0.3**2)).sum(1)
    np.testing.assert_allclose(converted(peer).log_prob_of(seen, actions), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("PPO", {}),
        ("A2C", {"full_std": False, "use_expln": True}),
        ("PPO", {"squash_output": True, "activation_fn": nn.ReLU}),
        ("SAC", {}),
        ("SAC", {"clip_mean": 0.5, "activation_fn": nn.PReLU}),
        ("SAC", {"clip_mean": 0.0}),
        ("SAC", {"clip_mean": math.inf}),
    ],
)
def test_gsde_keeps_its_deterministic_actions(algorithm, options):
    peer = Peer(algorithm, mixed(), use_sde=True, **options)
    if (limit := options.get("clip_mean", 2.0)) in (0.5, 2.0) and algorithm == "SAC":
        assert 0 < (np.abs(peer.outputs(observations(peer.observation))) == limit).mean() < 1
    with pytest.warns(UserWarning, match="It explored by gSDE"):
        converted(peer)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_the_noise_in_place_of_gsde_has_its_size(algorithm):
    last = np.float32([[0.5, -1, 2]])
    peer = Peer(algorithm, action=spaces.Box(-3, 3, (2,)), data={"_last_obs": last}, use_sde=True)
    body = "mlp_extractor.policy_net" if algorithm == "PPO" else "actor.latent_pi"
    peer.parts[body][-2].bias.data += 1  # So that no ReLU is off.
    for weights in peer.parts["action_net" if algorithm == "PPO" else "actor.mu"].parameters():
        weights.data.zero_()  # So that no action is clipped.
    lrl.convert(peer.save())
    latent = peer.run(last, body)
    (log_std,) = peer.extra.values()
    theirs = latent @ (torch.randn(4000, *log_std.shape) * log_std.exp()).numpy()
    ours = lrl.load_policy("model.ckpt", deterministic=False)(last.repeat(4000, 0))
    np.testing.assert_allclose(
        (ours if algorithm == "PPO" else np.arctanh(ours / 3)).std(0), theirs.std(0)[0], rtol=0.07
    )


@pytest.mark.parametrize(("algorithm", "count", "ours"), [("SAC", 1, "SAC"), ("SAC", 3, "SAC"), ("DDPG", 2, "TD3")])
def test_another_number_of_critics(algorithm, count, ours):
    assert type(converted(Peer(algorithm, n_critics=count))).__name__ == ours


@pytest.mark.parametrize(
    "changes",
    [
        {"clip_obs": 2.5},
        {"clip_obs": 200.0},
        {"clip_obs": math.inf},
        {"epsilon": 0.3},
        {"norm_obs": False},
        {"norm_reward": False},
    ],
    ids=str,
)
def test_the_settings_of_vecnormalize(changes):
    converted(Peer(), Normalizer(**changes))


def test_only_some_parts_are_normalised():
    converted(Peer("DDPG", mixed()), Normalizer(mixed(), ["angle"]))


def test_a_mean_far_from_zero_loses_no_precision():
    peer, normalizer = Peer(), Normalizer()
    normalizer.obs_rms = Attributes(mean=np.array([3000.00012, -700.00003, 0]), var=np.full(3, 0.01), count=9.0)
    lrl.convert(peer.save(), normalizer=normalizer.save())
    raw = (observations(VECTOR, spread=0.1) + normalizer.obs_rms.mean).astype(np.float32)
    np.testing.assert_allclose(lrl.load_policy("model.ckpt")(raw), peer.predict(normalizer(raw)), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("clip", "moves"), [(10.0, True), (5.0, False)])
def test_true_statistics_go_on_from_their_count_and_stretched_ones_stay(clip, moves):
    normalizer = Normalizer(clip_obs=clip)
    moments = converted(Peer(), normalizer).actors[0].encoder.moments
    deviation = moments.deviation.clone()
    moments.update(torch.full((5000, 3), 7.0))
    mean = normalizer.obs_rms.mean
    np.testing.assert_allclose(moments.mean, (mean + 7) / 2 if moves else mean, rtol=1e-5)
    assert torch.allclose(moments.deviation, deviation) != moves


def test_the_spaces_of_old_gym_and_the_layout_of_old_releases():
    peer = Peer("SAC", spaces.Box(-1, 1, (3,)))
    for name in ("observation_space", "action_space"):
        space = peer.data[name]
        own = {"dtype": space.dtype, "shape": space.shape, "low": space.low, "high": space.high}
        peer.data[name] = Attributes(**own, np_random=np.random.RandomState(0))
    lrl.convert(peer.save(old=True), peer.env)
    seen = observations(peer.observation)
    np.testing.assert_allclose(lrl.load_policy("model.ckpt")(seen), peer.predict(seen), atol=1e-5)
    assert lrl.load_model("model.ckpt").log_temperature.item() == pytest.approx(-3)


def test_a_policy_asks_for_no_mask_that_the_model_never_saw():
    peer = Peer("DQN")
    with pytest.warns(UserWarning, match="gives action masks"):
        converted(peer, env=lambda: Task(VECTOR, peer.action, {"action_mask": np.ones(3, np.int8)}))


def test_converting_draws_nothing_from_the_global_generator():
    path = Peer().save()
    before = torch.get_rng_state()
    lrl.convert(path, Task)
    assert torch.equal(torch.get_rng_state(), before)
