"""Dict and Tuple actions, from the space to the env and back to the policy's caller."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.distributions import Categorical, Normal
from torchrl import data as specs
from torchrl.envs import EnvBase

import lightning_rl as lrl
from lightning_rl.compile import inductor
from lightning_rl.envs.gym_spaces import describe_agent
from lightning_rl.policy.graph import EnvUnits
from tests import cases, runs
from tests.compiling import as_traced
from tests.processes import on_ranks
from tests.second_device.running import emulated
from tests.structured import Drive, InParts
from tests.tensor_toys import TensorCounting
from tests.toys import Aim, Lamp, Team, first_batch, same_weights, score

NET, GRU = lrl.MLP([32]), lrl.GRU(4)
SMALL = {"rollout_steps": 4, "batch_size": 4, "update_epochs": 1}
ARRAYS = [
    spaces.Box(np.float32([2, -0.1]), np.float32([6, 0])),
    spaces.Box(-3, 3, (2, 1), np.float64),
    spaces.Box(0, 9, (), np.int32),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 4]], start=[[5, 0]]),
    spaces.MultiBinary(2),
]
KEYS = st.lists(st.sampled_from(["b", "a", "c d"]), min_size=3, unique=True) | st.just([1, 0, 2])


def nested(parts):
    lists = st.lists(parts, min_size=1, max_size=3)
    return lists.map(spaces.Tuple) | st.builds(lambda x, y: spaces.Dict(list(zip(x, y, strict=False))), KEYS, lists)


def group_of(action_space):
    return describe_agent(spaces.Discrete(2), action_space, False, "the env")


@given(nested(st.recursive(st.sampled_from(ARRAYS), nested, max_leaves=3)))
def test_any_action_comes_back_from_policy_units_with_its_structure_and_types(action_space):
    action_space.seed(0)
    action, described = action_space.sample(), lrl.Spaces((group_of(action_space),))
    space = lrl.Spaces.from_dict(described.to_dict()).groups[0].action
    assert space == described.groups[0].action
    inside = space.from_env(space.pick(action))
    reals = space.size - len(space.choices)
    assert (np.abs(inside[0, :reals]) <= 1).all() and (inside[0, reals:] < space.choices).all()
    (sent,) = space.one_by_one(space.to_env(inside))
    assert action_space.contains(sent) and type(sent) is type(action)
    np.testing.assert_allclose(*(spaces.flatten(action_space, x) for x in (sent, action)), atol=1e-6)
    np.testing.assert_allclose(EnvUnits(space)(torch.tensor(inside)), space.to_env(inside), atol=1e-6)


def test_the_log_probability_and_the_entropy_are_the_sums_over_the_parts():
    model = lrl.PPO(initial_std=0.5, observation_scaling="none")
    batch, head = first_batch(model, Drive), model.actors[0].tower.head
    head.weight.data.zero_()
    head.bias.data[:] = outputs = torch.tensor([0.2, -0.5, 0.1, 1, 2, 3, 0, 1, 2, 0])
    reals = Normal(
        torch.tensor([5, 4, -0.05]) + torch.tensor([5, 2, 0.05]) * outputs[:3], torch.tensor([2.5, 1, 0.025])
    )
    gear, lamps = Categorical(logits=outputs[3:6]), Categorical(logits=outputs[6:].view(2, 2))
    action = {"arm": ([3, -0.02], [1, 0]), "gear": 0, "throttle": 7}
    expected = reals.log_prob(torch.tensor([7, 3, -0.02])).sum() + lamps.log_prob(torch.tensor([1, 0])).sum()
    expected = pytest.approx(expected.item() + gear.logits[1].item(), abs=1e-4)
    assert model.log_prob_of([1, 1], action) == expected
    assert model.log_prob_of([[1, 1], [1, -1]], [action, action]).tolist() == [expected] * 2
    model.loss(batch)
    entropy = 3 * Normal(0, 0.5).entropy() + gear.entropy() + lamps.entropy().sum()
    assert model.recorded["train/entropy"].item() == pytest.approx(entropy.item(), abs=1e-5)
    for wrong, words in (({"gear": 0}, "must have the parts"), (action | {"gear": 2}, "are not in Dict")):
        with pytest.raises(lrl.UsageError, match=words):
            model.log_prob_of([1, 1], wrong)


LEARNING = {"rollout_steps": 16, "update_epochs": 4, "lr": 1e-2}
REPLAYING = {"lr": 3e-3, "batch_size": 64, "prefill_frames": 200}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "env", "frames"),
    [
        (partial(lrl.PPO, NET, NET, initial_std=0.5, **LEARNING), Drive, 2500),
        (partial(lrl.MAPPO, NET, NET, distribution="beta", **LEARNING), partial(Team, Drive), 2000),
        (partial(lrl.REINFORCE, NET, episodes_per_update=8, lr=2e-2, initial_std=0.5, schedule="linear"), Drive, 4000),
        (partial(lrl.SAC, NET, lrl.MLP([64, 32]), **REPLAYING), lambda: InParts(Aim()), 700),
        (partial(lrl.TD3, NET, lrl.MLP([64, 32]), **REPLAYING), lambda: InParts(Aim()), 700),
    ],
)
def test_every_part_is_learned(model, env, frames):
    assert score(model(), env, frames) > -0.15  # A constant action gets -2.25 in Drive, and -0.33 in Aim.


def test_dqn_learns_parts_that_are_all_discrete():
    assert score(lrl.DQN(batch_size=32), lambda: InParts(Lamp()), 600) == 1


@pytest.mark.parametrize(
    ("model", "env", "other"),
    [
        *((kind, Drive, "PPO, or BC on a log") for kind in (lrl.SAC, lrl.DDPG, lrl.TD3, lrl.DQN, lrl.IQL)),
        *((kind, partial(Team, Drive), "MAPPO") for kind in (lrl.MADDPG, lrl.QMIX)),
    ],
)
def test_a_mixture_is_refused_by_those_that_cannot_learn_it(model, env, other):
    with pytest.raises(lrl.UsageError, match=rf"^{model.__name__} .* both continuous and discrete .* Use {other}\.$"):
        score(model(), env, 10)


def test_a_part_that_cannot_be_learned_is_named():
    for part, words in ((spaces.Text(2), "a Text"), (spaces.Dict(), "an empty Dict")):
        with pytest.raises(lrl.UsageError, match=rf"holds {words} at 'a\.0'"):
            group_of(spaces.Dict(a=spaces.Tuple([part])))
    endless = lrl.Spaces((group_of(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, np.inf)])),))
    with pytest.raises(lrl.UsageError, match="needs finite action bounds"):
        lrl.PPO(distribution="beta").build(endless)
    with pytest.raises(lrl.UsageError, match="Use 'normal' or 'auto'"):
        lrl.PPO(distribution="categorical").build(endless)


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["nested", "flat"])
@pytest.mark.parametrize(
    "options",
    [
        {"action_repeat": 1},
        {"stepping": "subprocess"},
        {"collector": "torchrl.collectors.Collector"},
        {"env": lambda **kwargs: Team(Drive, **kwargs)},
    ],
)
def test_masks_hold_however_the_envs_are_stepped(masks, options):
    data = runs.data(**{"env": Drive, "env_kwargs": {"length": 3, "masks": masks}, "total_frames": 24} | options)
    model = (lrl.MAPPO if data.spaces.multi_agent else lrl.PPO)(GRU, GRU, **SMALL)
    runs.fit(model, data)  # The env fails on an illegal gear.
    assert model.spaces.groups[0].masked and model.frames == 24


def test_the_forms_of_a_mask():
    group = group_of(Drive().action_space)
    for mask in ({"arm": (None, [0, 1, 1, 1])}, (None, None, [0, 1, 1, 1]), [1, 1, 1, 0, 1, 1, 1]):
        assert group.read_mask(mask, "the env").tolist() == [1, 1, 1, 0, 1, 1, 1]
    for mask, words in (({"gears": [1] * 3}, "'gears', which is no part"), ({"gear": [1]}, "1 flags for 'gear'")):
        with pytest.raises(lrl.UsageError, match=words):
            group.read_mask(mask, "the env")


DRIVE = partial(Drive, length=7, masks="nested")
CASE = replace(cases.CASES["PPO-recurrent"], env=DRIVE)


def in_subprocesses(env, seed, ranks):
    return runs.data(env, env_kwargs={}, stepping="subprocess"), {}


@pytest.mark.slow
@pytest.mark.parametrize("source", [cases.online, in_subprocesses])
@pytest.mark.filterwarnings("error:The episodes in progress")
def test_a_resume_is_exact(source):
    case = replace(CASE, source=source)
    assert same_weights(cases.train_with_stops(case)[0], cases.train(case)[0])


def weights_on_two_ranks():
    return {key: values.numpy() for key, values in cases.train(CASE, ranks=2)[0].state_dict().items()}


@pytest.mark.slow
def test_two_ranks_agree():
    statuses, weights = on_ranks(weights_on_two_ranks, ranks=2)
    assert statuses == [0, 0]
    np.testing.assert_equal(*weights)


@pytest.mark.filterwarnings("error:.*compil")
def test_a_traced_update_equals_the_eager_one(monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    models = [runs.ppo(compile=flag, entropy_weight=0.1) for flag in (False, True)]
    for model in models:
        runs.fit(model, runs.data(DRIVE, total_frames=16))
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-5, rtol=1e-4)


@pytest.fixture
def model():
    model = lrl.PPO(GRU, NET, **SMALL)
    runs.fit(model, runs.data(DRIVE, total_frames=8), root="run")
    for weights in model.actors.parameters():
        weights.data.normal_()
    return model


def test_a_loaded_policy_gives_the_envs_own_structure_for_one_env_and_for_a_batch(model):
    policy, env, envs = lrl.load_policy(runs.LAST, deterministic=False), DRIVE(), gym.vector.SyncVectorEnv([DRIVE] * 3)
    observation, info = env.reset(seed=0)
    for _ in range(7):
        action = policy(observation, action_mask=info["action_mask"])
        assert list(action) == ["throttle", "gear", "arm"] and type(action["gear"]) is int
        assert env.action_space.contains(action)
        observation, *_, info = env.step(action)
    policy.reset()
    observations, infos = envs.reset(seed=0)
    for _ in range(7):
        actions = policy(observations, action_mask=infos["action_mask"])
        assert envs.action_space.contains(actions)
        observations, *_, infos = envs.step(actions)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_has_an_output_for_each_part(model, suffix):
    interface = lrl.export_policy(model, f"policy{suffix}")
    assert list(interface["outputs"]) == [
        "action_throttle",
        "action_gear",
        "action_arm_0",
        "action_arm_1",
        "next_state",
    ]
    inputs = {name: np.zeros(x["shape"], x["dtype"]) for name, x in interface["inputs"].items()}
    policy, mask = model.policy(), np.array([[0, 1, 1, 1, 1, 0, 1]], bool)
    graph = (
        torch.export.load("policy.pt2").module() if suffix == ".pt2" else onnxruntime.InferenceSession("policy.onnx")
    )
    for seen in np.float32([[[1, -1]], [[-1, -1]], [[1, 1]]]):
        inputs |= {"observation": seen, "action_mask": mask}
        outputs = graph(*map(torch.tensor, inputs.values())) if suffix == ".pt2" else graph.run(None, inputs)
        *parts, inputs["state"] = map(np.asarray, outputs)
        action = policy(seen, action_mask=mask)
        for found, expected in zip(parts, [action["throttle"], action["gear"], *action["arm"]], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)
            assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)


def test_parts_whose_outputs_would_share_a_name_are_refused():
    space = spaces.Dict(a_b=spaces.Discrete(2), a=spaces.Dict(b=spaces.Discrete(2)))
    with pytest.raises(lrl.UsageError, match="'action_a_b'"):
        lrl.export_policy(lrl.PPO().build(lrl.Spaces((group_of(space),))), "policy.pt2")


class TensorGears(TensorCounting):
    """Insists on tensors of the space's own types, and on the one gear that its mask allows."""

    single_action_space = spaces.Dict(gear=spaces.Discrete(2, start=1), throttle=spaces.Box(2, 6, (1,)))

    def _with_mask(self, info):
        return info | {"action_mask": {"gear": self.numbers[:, None] % 2 == torch.arange(2, device=self.device)}}

    def reset(self, **kwargs):
        observations, info = super().reset(**kwargs)
        return observations, self._with_mask(info)

    def step(self, actions):
        assert (actions["gear"].dtype, actions["throttle"].dtype) == (torch.int64, torch.float32)
        assert torch.equal(actions["gear"], 1 + self.numbers % 2) and (actions["throttle"] >= 2).all()
        *result, info = super().step(actions["gear"])
        return *result, self._with_mask(info)


def train_on_a_device(device):
    data = runs.data(TensorGears, env_kwargs={"mode": "NEXT_STEP"}, total_frames=8)
    return runs.fit(runs.ppo(), data, accelerator=device, precision="bf16-mixed").global_step


def test_an_env_of_tensors_on_a_device_gets_its_parts_there():
    assert emulated(train_on_a_device) > 0


class Pedals(EnvBase):
    """A TorchRL env with two action keys under `root`. It pays 1 for the observed gear, less the throttle's miss."""

    def __init__(self, root):
        super().__init__()
        self.keys = [(*root, "gear"), (*root, "throttle")]
        self.reward_spec = specs.Unbounded((1,))
        self.observation_spec = specs.Composite(observation=specs.Unbounded((1,)))
        parts = [specs.OneHot(2), specs.Bounded(2, 6, (1,))]
        self.full_action_spec = specs.Composite(dict(zip(self.keys, parts, strict=True)))

    def _reset(self, tensordict=None, **kwargs):
        return TensorDict(observation=torch.randint(2, (1,)).float())

    def _step(self, tensordict):
        assert self.full_action_spec.is_in(tensordict.select(*self.keys))
        gear, throttle = (tensordict[key] for key in self.keys)
        reward = gear[tensordict["observation"].long()].float() - (throttle - 5).abs()
        return self._reset().update({"reward": reward.reshape(1), "done": torch.tensor([True])})

    def _set_seed(self, seed):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("root", [(), ("action",)])
def test_a_torchrl_envs_action_keys_are_the_parts(root):
    model = lrl.PPO(NET, NET, initial_std=0.5, **LEARNING | {"rollout_steps": 64})
    found = score(model, partial(Pedals, root), 256 if root else 640, num_envs=1, eval_episodes=4)
    assert str(model.spaces.groups[0].action) == "Dict(gear: Discrete(2), throttle: Box(2, 6, (1,), float32))"
    env = Pedals(root)
    played = env.rollout(8, model.policy().as_module(env), break_when_any_done=False)
    assert min(found, played["next", "reward"].mean()) > (0 if root else 0.8)
