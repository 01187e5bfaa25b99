"""An algorithm's networks behave as any PyTorch modules do."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.policy import Actors, StochasticActor
from tests import toys
from tests.runs import LAST, At, Watch, data, fit, ppo, replaying

NET = lrl.MLP([8])
EVERY_KIND = {"PPO": ppo, "DDPG": replaying, "TD3": partial(replaying, lrl.TD3), "SAC": partial(replaying, lrl.SAC)}


def built(model, module=None):
    return model.build((module or data()).spaces)


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def with_a_head(base):
    class WithAHead(base):
        def build_networks(self, spaces):
            super().build_networks(spaces)
            self.head = nn.Linear(2, 2)

        def loss(self, batch):
            return (
                super().loss(batch) + (self.head(batch["observation"]) - batch["next", "observation"]).square().mean()
            )

    return WithAHead


@pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)
def test_a_subclasss_head_is_trained_and_every_weight_is_in_the_optimiser_once(make):
    model = built(with_a_head(type(make()))(**make().arguments))
    before = snapshot(model.head)
    held = [x for group in fit(model).optimizers[0].param_groups for x in group["params"]]
    assert sorted(map(id, held)) == sorted(id(x) for x in model.parameters() if x.requires_grad)
    assert not any(torch.equal(before[name], x) for name, x in model.head.state_dict().items())


def test_a_run_of_format_1_that_never_trained_its_head_resumes_and_trains_it():
    cls = with_a_head(lrl.PPO)
    fit(cls(**ppo().arguments), root="run", max_epochs=1)
    checkpoint = torch.load(LAST)
    (optimizer,) = checkpoint["optimizer_states"]
    for number in optimizer["param_groups"].pop()["params"]:
        del optimizer["state"][number]
    torch.save(checkpoint, LAST)
    model = cls(**ppo().arguments)
    fit(model, ckpt_path=LAST)
    assert not torch.equal(model.head.weight, checkpoint["state_dict"]["head.weight"])


@pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)
def test_hooks_fire_on_every_module_that_runs(make):
    model, called = built(make()), set()
    parts = {name: x for name, x in model.named_modules() if name.startswith(("actors", "critics."))}
    expected = {name for name, x in parts.items() if type(x) is not nn.ModuleList}
    for name, module in parts.items():
        module.register_forward_hook(lambda *_, name=name: called.add(name))
    fit(model, max_steps=2)
    assert called == expected


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_layer_trains_and_its_target_follows(normalize):
    model = built(replaying(lr=0.01, tau=1.0))
    layers = [normalize(tower.body[0]) for tower in (model.actors[0].tower, model.critics[0][0].tower)]
    before = [snapshot(layer) for layer in layers]
    fit(model)
    for layer, earlier in zip(layers, before, strict=True):
        assert not any(torch.equal(earlier[name], weights) for name, weights in layer.named_parameters())
    assert toys.same_weights(model.targets["critics"].copy, model.critics)
    assert model.policy()(np.float32([0.1, 0.2])).shape == (2,)


def federation(algorithm):
    module = lrl.FederatedDataModule([partial(toys.Aim, length=7)] * 2, total_frames=48, seed=0, eval_episodes=1)
    return lrl.Federated(algorithm, 4), module


@pytest.mark.parametrize("evaluation_mode", [True, False])
def test_a_frozen_backbone_with_batch_norm_stays_as_it_was_left(evaluation_mode):
    backbone = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)).requires_grad_(False).train(not evaluation_mode)
    before, top = snapshot(backbone), nn.Linear(4, 4)
    first = snapshot(top)
    fit(ppo(actor=nn.Sequential(backbone, top)))
    assert toys.same_weights(backbone, before) and not toys.same_weights(top, first) and top.training


def test_a_layer_that_is_not_frozen_keeps_the_mode_that_it_was_given():
    body = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4))
    fit(ppo(actor=body))
    assert (body[1].num_batches_tracked, body[2].num_batches_tracked) == (0, 36)


def test_a_frozen_layer_stays_frozen_in_a_federation():
    algorithm = built(replaying())
    before = snapshot(algorithm.actors[0].tower.body.requires_grad_(False))
    model, module = federation(algorithm)
    fit(model, module)
    for each in (model, *(client.model for client in model.clients.values())):
        assert toys.same_weights(each.actors[0].tower.body, before)
    assert not toys.same_weights(model.actors[0].tower.head, algorithm.actors[0].tower.head)


@pytest.mark.parametrize("algorithm", [lrl.MAPPO, lrl.MADDPG])
def test_a_frozen_groups_policy_is_fixed(algorithm):
    module = data("mpe2/simple_speaker_listener_v4", env_kwargs={"max_cycles": 5})
    small = ppo() if algorithm is lrl.MAPPO else replaying()
    model = built(algorithm(**small.arguments | {"observation_scaling": "running"}), module)
    model.actors[0].requires_grad_(False)
    before = [snapshot(actor.encoder) for actor in model.actors]
    fit(model, module)
    assert [toys.same_weights(actor.encoder, x) for actor, x in zip(model.actors, before, strict=True)] == [True, False]


def test_weights_that_thaw_during_a_run_are_trained_and_resume_exactly():
    def train(stop=(), **arguments):
        model = built(ppo())
        body = model.actors[0].tower.body.requires_grad_(False)
        torch.manual_seed(0)
        watch = Watch(lambda *_: body[0].weight.sum().item())
        fit(model, callbacks=[At(0, 11, body.requires_grad_), watch, *stop], **arguments)
        return model, watch.seen

    torch.manual_seed(0)
    whole, sums = train()
    assert len(set(sums[:13])) == 1 and len(set(sums[13:])) == 23
    torch.manual_seed(0)
    with pytest.raises(SystemExit):
        train([At(1, 5)], root="run")
    assert toys.same_weights(train(ckpt_path=LAST)[0], whole)


def test_one_trunk_in_both_the_actor_and_the_critic_is_shared():
    trunk = nn.Sequential(nn.Linear(2, 8), nn.Tanh())
    model, before = ppo(actor=nn.Sequential(trunk, nn.Linear(8, 8)), critic=trunk), snapshot(trunk)
    fit(model, root="run")
    assert model.actors[0].tower.body[0] is model.critics[0].tower.body is trunk
    assert not toys.same_weights(trunk, before)
    fresh = nn.Sequential(nn.Linear(2, 8), nn.Tanh())
    loaded = lrl.load_model(LAST, actor=nn.Sequential(fresh, nn.Linear(8, 8)), critic=fresh)
    assert toys.same_weights(loaded, model) and loaded.actors[0].tower.body[0] is loaded.critics[0].tower.body


def layers(inputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())


@pytest.mark.slow
def test_plain_modules_learn_and_twin_critics_start_apart():
    actor, critic = layers(2), layers(4)
    model = built(lrl.SAC(actor, critic, batch_size=64, lr=3e-3))
    first, second = (each.tower.body for each in model.critics[0])
    assert first is critic and not any(map(torch.equal, first.parameters(), second.parameters()))
    assert toys.score(model, toys.Aim, 700, {"default_root_dir": "run"}) > -0.08
    blank, seen = layers(2), np.float32([0.3, -0.2])
    untouched = snapshot(blank)
    np.testing.assert_equal(lrl.load_policy(LAST, actor=blank)(seen), model.policy()(seen))
    assert toys.same_weights(blank, untouched)
    with pytest.raises(lrl.UsageError, match=r"Pass it again when loading: actor=\.\.\."):
        lrl.load_policy(LAST)


def test_a_run_with_plain_modules_resumes_exactly():
    def make():
        torch.manual_seed(1)
        return replaying(lrl.TD3, actor=layers(2), critic=layers(4))

    whole, resumed = make(), make()
    fit(whole)
    fit(make(), root="run", max_epochs=1)
    fit(resumed, ckpt_path=LAST)
    assert toys.same_weights(resumed, whole)


def test_a_module_of_the_wrong_size_is_refused_with_a_fix_that_works():
    with pytest.raises(lrl.UsageError, match=r"shape \[batch, 4\].*nn.LazyLinear"):
        built(lrl.SAC(critic=layers(2)))
    assert fit(replaying(lrl.SAC, critic=nn.LazyLinear(8))).global_step == 28


def test_each_client_of_a_federation_has_its_own_copy_of_a_plain_module():
    model, module = federation(replaying(actor=layers(2)))
    fit(model, module)
    assert len({id(x.actors[0].tower.body) for x in (model, *(each.model for each in model.clients.values()))}) == 3


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten())


@pytest.mark.slow
@pytest.mark.parametrize("encoder", [lambda: lrl.CNN([[4, 4, 4]], [64]), convolutions])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_shared_encoder_learns_from_images(algorithm, encoder):
    if algorithm == "PPO":
        model, frames = lrl.PPO(encoder=encoder(), rollout_steps=32, lr=1e-3, update_epochs=5), 1500
    else:
        model, frames = (
            lrl.DQN(lrl.MLP([32]), encoder=encoder(), batch_size=32, epsilon_end=0.5, schedule="constant"),
            600,
        )
    assert toys.score(model, toys.Lamp, frames, {"default_root_dir": "run"}) == 1
    trained = [x for x in model.modules() if isinstance(x, nn.Conv2d) and x.weight.requires_grad]
    assert len(trained) == 1 and toys.same_weights(lrl.load_model(LAST, encoder=encoder()), model)


def gradient_of(model, batch):
    model.zero_grad()
    model.loss(batch).backward()
    return torch.cat([weights.grad.flatten() for weights in model.actors.trunks()[0].parameters()])


def test_both_of_ppos_losses_train_the_encoder():
    model = ppo(encoder=NET)
    batch = toys.first_batch(model, toys.Aim)
    both = gradient_of(model, batch)
    model.critic_weight = 0.0
    assert gradient_of(model, batch).any() and not torch.equal(gradient_of(model, batch), both)


@pytest.mark.parametrize("network", [NET, lrl.GRU(4)])
@pytest.mark.parametrize("algorithm", [lrl.DDPG, lrl.TD3, lrl.SAC])
def test_only_the_critics_loss_trains_a_replay_algorithms_encoder(algorithm, network):
    model = replaying(algorithm, actor=network, critic=network, encoder=NET, prioritized=True)
    batch = toys.first_batch(model, partial(toys.Aim, length=9))
    assert gradient_of(model, batch).any()
    batch["weight"].zero_()  # Silences the critics' own loss.
    assert not gradient_of(model, batch).any() and model.actors[0].tower.head.weight.grad.any()


def test_targets_read_through_an_encoder_that_trails():
    model = replaying(encoder=NET)
    batch = toys.first_batch(model, partial(toys.Aim, length=9))

    def target():
        (step,) = model.transitions(batch)
        return model.critics[0].target(step.next, model.actors[0].target_action(step.next))

    before = target()
    model.actors.trunks()[0].body[0].weight.data += 1
    assert_close(target(), before)
    model.move_targets(1.0)
    assert not torch.allclose(target(), before)


def test_an_encoder_with_memory_is_refused_with_a_fix_that_works():
    with pytest.raises(lrl.UsageError, match=r"feed-forward.*GRU as the actor"):
        built(ppo(encoder=lrl.GRU(4)))
    assert fit(ppo(encoder=NET, actor=lrl.GRU(4))).global_step > 0


class RewardWeighted(lrl.OffPolicyAlgorithm):
    """Imitates the replay's actions in proportion to their reward."""

    def build_networks(self, spaces):
        self.actors = Actors(StochasticActor(group, NET, **self.actor_options) for group in spaces.groups)

    def group_loss(self, actor, critics, step):
        policy = actor.distribution_of(step.outputs(actor.tower), step.data)
        return -step.mean(step.reward * policy.log_prob(step.data["action"]))


def test_a_replay_algorithm_with_a_stochastic_actor_learns():
    assert toys.score(RewardWeighted(lr=0.02, batch_size=32, updates_per_frame=0.5), toys.Match, 300) == 1


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (partial(lrl.DDPG, ou_theta=0.5), "ou_theta"),
        (partial(lrl.TD3, priority_alpha=0.5), "priority_alpha"),
        (partial(lrl.DQN, tau=0.5, target_interval=9), "tau"),
        (partial(lrl.PPO, lr_milestones=[0.1]), "lr_milestones"),
        (partial(lrl.REINFORCE, critic_lr=0.1), "critic_lr"),
        (lambda: built(lrl.PPO(initial_std=0.5), data(toys.Match)), "initial_std"),
    ],
)
def test_an_argument_that_does_nothing_gets_a_warning(make, name):
    with pytest.warns(UserWarning, match=f"{name} does nothing"):
        make()


def test_arguments_that_do_something_or_have_their_defaults_get_none():
    with warnings.catch_warnings(action="error"):
        lrl.DDPG(noise="ou", ou_theta=0.5, prioritized=True, priority_alpha=0.5, lr_milestones=[0.5, 0.75])
