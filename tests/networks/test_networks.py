import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, nn
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.networks.distributions import Beta, Categorical, Normal
from lightning_rl.networks.encoder import Encoder, Inputs, InputShape
from lightning_rl.networks.modes import TRACING
from lightning_rl.networks.normalization import RunningMoments
from lightning_rl.networks.target import Target
from lightning_rl.networks.tower import build_tower
from lightning_rl.spaces import Space


@given(
    st.sampled_from([lrl.GRU, lrl.LSTM]),
    st.integers(1, 3),
    st.sampled_from([(), (1,), (3,)]),
    st.booleans(),
    st.integers(0, 99),
)
def test_whole_sequences_single_steps_and_the_traced_form_agree(kind, layers, agents, shared, seed):
    torch.manual_seed(seed)
    separate = 0 if shared or not agents else agents[0]
    tower = build_tower(kind(5, layers, before=lrl.MLP([4])), InputShape(2), 3, separate=separate)
    inputs, is_init = Inputs(torch.randn(3, 6, *agents, 2)), torch.rand(3, 6, *agents, 1) < 0.25
    state = torch.randn(3, *agents, tower.state_size)
    stepped, states = tower.unroll(inputs, state, is_init)
    assert_close(tower(inputs, state, is_init), (stepped, states[:, -1]))
    token = TRACING.set(True)
    traced = tower(inputs, state, is_init)
    TRACING.reset(token)
    assert_close(traced, (stepped, states[:, -1]))


@pytest.mark.parametrize("kind", [lrl.GRU, lrl.LSTM])
def test_a_reset_hits_only_its_own_env_and_agent(kind):
    tower = build_tower(kind(5, 2), InputShape(2), 3)
    inputs, state = Inputs(torch.randn(3, 4, 3, 2)), torch.randn(3, 3, tower.state_size)
    never = torch.zeros(3, 4, 3, 1, dtype=torch.bool)
    once = never.clone()
    once[1, 2, 0] = True
    changed = (tower(inputs, state, once)[0] - tower(inputs, state, never)[0]).abs().amax(-1) > 1e-6
    assert changed.nonzero().tolist() == [[1, 2, 0], [1, 3, 0]]
    alone = tower.head(tower.body.rnn(inputs.vector[1:2, 2:, 0])[0])
    assert_close(tower(inputs, state, once)[0][1:2, 2:, 0], alone)


def test_dropout_acts_only_in_training():
    tower = build_tower(lrl.GRU(8, 2, dropout=0.5), InputShape(2), 3)
    arguments = Inputs(torch.randn(2, 3, 2)), torch.zeros(2, 16), torch.zeros(2, 3, 1, dtype=torch.bool)
    assert not torch.equal(tower(*arguments)[0], tower(*arguments)[0])
    assert torch.equal(tower.eval()(*arguments)[0], tower(*arguments)[0])


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(0, 99))
def test_running_moments_equal_those_of_all_the_data(sizes, seed):
    torch.manual_seed(seed)
    moments, parts = RunningMoments(2), [100 + 3 * torch.randn(size, 2) for size in sizes]
    for part in parts:
        padded = torch.cat([part, torch.full((1, 2), 1e6)])
        moments.update(padded, torch.arange(len(padded))[:, None] < len(part))
    assert_close(moments.mean, torch.cat(parts).mean(0))
    assert_close(moments.variance, torch.cat(parts).var(0, correction=0), rtol=1e-3, atol=1e-4)


def test_the_encoder_scales_reals_and_codes_discretes():
    real = Space.of("box", (2,), "float64", [0, -np.inf], [10, np.inf], ("real",))
    choice = Space.of("multi_discrete", (2,), "int64", [2, -1], [4, 0], ("choice",))
    found = Encoder((real, choice), "bounds")({"real": torch.tensor([[7.5, 3.0]]), "choice": torch.tensor([[4, -1]])})
    assert found.vector.tolist() == [[0.5, 3.0, 0, 0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("shape", "stack", "channels"), [((8, 9, 3), 1, 3), ((3, 8, 9), 2, 6), ((8, 9), 4, 4), ((8, 9, 3), 2, 6)]
)
def test_images_reach_the_network_channels_first_with_their_pixels_in_place(shape, stack, channels):
    image = torch.zeros(5, *(stack,) * (stack > 1), *shape, dtype=torch.uint8)
    image[(..., 2, 7, slice(None)) if shape[-1] == 3 else (..., 2, 7)] = 255
    (found,) = Encoder((Space.box(shape, 0, 255, "uint8"),), "running", stack)(image).images
    assert found.shape == (5, channels, 8, 9)
    assert found[..., 2, 7].eq(1).all() and found.sum() == 5 * channels


def test_normal_and_beta_agree_with_torch():
    outputs, log_std, action = torch.randn(5, 4), torch.randn(2), torch.rand(5, 2) * 2 - 1
    normal = distributions.Normal(outputs[:, :2], log_std.exp())
    assert_close(Normal(outputs[:, :2], log_std).log_prob(action), normal.log_prob(action).sum(-1, keepdim=True))
    assert_close(Normal(outputs[:, :2], log_std).entropy(), normal.entropy().sum(-1, keepdim=True))
    ours = Beta(outputs)
    unit = distributions.Beta(ours.alpha, ours.beta)
    stretched = distributions.TransformedDistribution(unit, distributions.AffineTransform(-1, 2))
    assert_close(ours.log_prob(action), stretched.log_prob(action).sum(-1, keepdim=True))
    assert_close(ours.entropy(), (unit.entropy() + np.log(2)).sum(-1, keepdim=True))
    assert_close(ours.mode(), 2 * unit.mean - 1)


def test_a_squashed_sample_has_torchs_log_probability():
    mean, log_std = 0.3 * torch.randn(2, 6, 3)
    action, log_prob = Normal(mean, log_std - 1).squashed_sample()
    theirs = distributions.TransformedDistribution(
        distributions.Normal(mean, (log_std - 1).exp()), distributions.TanhTransform()
    )
    assert_close(log_prob, theirs.log_prob(action).sum(-1, keepdim=True), atol=1e-4, rtol=1e-4)


def test_categorical_samples_legal_choices_at_their_probabilities():
    logits = torch.tensor([1.0, 3.0, 1.0, 100.0, 3.0]).log().expand(20_000, 5)
    choice = Categorical(logits, (2, 3), torch.tensor([True, True, True, False, True]))
    samples = choice.sample()
    assert samples[:, 0].float().mean() == pytest.approx(0.75, abs=0.01)
    assert (samples[:, 1].bincount() / 20_000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert choice.gumbel_softmax().mean(0).tolist() == pytest.approx([0.25, 0.75, 0.25, 0, 0.75], abs=0.01)
    assert choice.log_prob(torch.tensor([1, 0]).expand(20_000, 2))[0].exp() == pytest.approx(0.75 * 0.25)
    assert choice.entropy()[0] == pytest.approx(-2 * (0.25 * np.log(0.25) + 0.75 * np.log(0.75)))


def test_a_target_trails_the_weights_takes_the_buffers_and_never_trains():
    source = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    target, before = Target(source).train(), source[0].weight.item()
    source[0].weight.data += 1
    source(torch.randn(9, 1) + 5)
    target.follow(0.25)
    assert target.network[0].weight.item() == pytest.approx(before + 0.25)
    assert torch.equal(target.network[1].running_mean, source[1].running_mean)
    assert not target.network[1].training


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lrl.MLP(64), r"list of widths"),
        (lambda: lrl.MLP([64], "rleu"), "activation must be one of"),
        (lambda: lrl.GRU(0), "hidden_size must be a whole number"),
        (lambda: lrl.GRU(hiden_size=3), "Did you mean 'hidden_size'"),
        (lambda: lrl.PPO(actor=nn.Linear), "must be a torch.nn.Module or a Network"),
        (lambda: build_tower(lrl.CNN(), InputShape(3), 1), "CNN needs an image"),
        (lambda: build_tower(lrl.CNN([[8, 9, 1]]), InputShape(0, ((1, 8, 8),)), 1), "too small"),
    ],
)
def test_bad_networks_are_refused(make, message):
    with pytest.raises(lrl.UsageError, match=message):
        make()


def test_the_last_layer_may_have_its_own_activation():
    layers = lrl.MLP([4, 3, 2], "mish", layer_norm=True, last_activation="tanh").build(5)
    assert [type(layer) for layer in layers[2::3]] == [nn.Mish, nn.Mish, nn.Tanh]
    with pytest.raises(lrl.UsageError, match=r"last_activation must be .* Did you mean 'tanh'"):
        lrl.MLP(last_activation="tnah")
