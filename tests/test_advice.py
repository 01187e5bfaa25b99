"""Where a message of the Python interface names a fix, the fix works. Envs and the command have files of their own."""

import inspect
import shutil
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import OneCycleLR
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymEnv, InitTracker

import lightning_rl as lrl
from lightning_rl.arguments import argument_defaults
from lightning_rl.networks import Target
from lightning_rl.policy import Actors, StochasticActor
from lightning_rl.results.curves import Panel, draw_curves
from lightning_rl.results.statistics import as_curve, estimate
from tests import toys
from tests.processes import on_ranks
from tests.runs import BEST, LAST, At, data, fit, ppo, replaying
from tests.toys import Aim, Counting, Lamp, Match, OneLegal, Team
from tests.valves import log, table

NET = lrl.MLP([8])
UNBOUNDED = partial(Aim, high=(9, np.inf))
MATCHES = partial(Team, Match)


TINY = {"actor": NET, "critic": NET, "rollout_steps": 4, "batch_size": 8, "update_epochs": 1}
TINY |= {"prefill_frames": 0, "replay_size": 200, "updates_per_frame": 0.125}


def small(algorithm, **arguments):
    """With `train`: one update for each rollout."""
    known = argument_defaults(algorithm).keys() - ({"critic"} if algorithm is lrl.REINFORCE else set())
    return algorithm(**{name: value for name, value in TINY.items() if name in known} | arguments)


def train(algorithm=lrl.PPO, module=data, optimizer=(), ckpt_path=None, **arguments):
    """Train for a moment. Each argument goes to the Trainer, the DataModule or the algorithm, whichever takes it."""
    for_trainer = {name: arguments.pop(name) for name in inspect.signature(L.Trainer).parameters if name in arguments}
    taken = argument_defaults(lrl.RolloutDataModule) | argument_defaults(lrl.TrajectoryDataModule)
    for_data = {name: arguments.pop(name) for name in taken if name in arguments}
    model = small(algorithm, **arguments).use_optimizer(*optimizer)
    short = {"total_frames": 16, "eval_episodes": 1, "env_kwargs": {"length": 2}} if module is data else {}
    fit(model, module(**short | for_data), ckpt_path, **for_trainer)
    assert model.updates > 0
    return model


clone = partial(train, lrl.BC, partial(log, source=table()), max_steps=2)


def federate(algorithm=lambda: lrl.Federated(replaying(), 2), **arguments):
    given = {"env": Aim, "client_env_kwargs": [{}, {}], "total_frames": 24, "eval_episodes": 1} | arguments
    fit(algorithm(), lrl.FederatedDataModule(**given))


def built(model, env=Aim):
    return model.build(lrl.RolloutDataModule(env).spaces)


def case(message, call, refused, *mended):
    """`call(**refused)` gives the message. With the changes in any one of `mended` it does not, and runs to its end."""
    return pytest.param(message, call, refused, mended, id=message)


def given(message, call, refused, *mended):
    """A `case` of a call with one argument."""
    return case(message, lambda value: call(value), {"value": refused}, *({"value": each} for each in mended))


def either(name, *values):
    return [{name: value} for value in values]


def follow(message, call, refused, mended):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{message}")
        with pytest.raises((lrl.UsageError, lrl.RunError, NotImplementedError, UserWarning), match=message) as caught:
            call(**refused)
        assert "\n" not in str(caught.value) and mended
        for changes in mended:
            call(**refused | changes)


def follows(*cases):
    return pytest.mark.parametrize(("message", "call", "refused", "mended"), cases)


def pair():
    return SyncVectorEnv([Counting] * 2)


class Endless(Counting):
    def __init__(self, length=None):
        super().__init__(900)


class Wild(Aim):
    def __init__(self, length, reward):
        super().__init__(length=length)
        self.reward = reward

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.reward, *rest


def paying(reward):
    return {"env": partial(Wild, reward=reward)}


def warmed_up(assigned, **arguments):
    model = ppo(**arguments)
    for name, value in assigned.items():
        setattr(model, name, value)
    assert built(model).schedule(0.25) == 0.5


def algorithms(*names):
    return either("algorithm", *(getattr(lrl, name) for name in names))


@pytest.mark.slow
@follows(
    case(r"2 named agents\. Use MAPPO\.", train, {"env": Team}, *algorithms("MAPPO")),
    case(
        "Use MADDPG, VDN or MAPPO",
        train,
        {"env": MATCHES, "algorithm": lrl.DQN},
        *algorithms("MADDPG", "VDN", "MAPPO"),
    ),
    case(r"single agent\. Use PPO", train, {"algorithm": lrl.MAPPO}, *algorithms("PPO")),
    case(r"single agent\. Use DDPG", train, {"algorithm": lrl.MADDPG}, *algorithms("DDPG")),
    case(r"single agent\. Use DQN", train, {"algorithm": lrl.VDN, "env": Match}, *algorithms("DQN")),
    case("Use SAC, TD3, DDPG or PPO", train, {"algorithm": lrl.DQN}, *algorithms("SAC", "TD3", "DDPG", "PPO")),
    case("Use DQN, DDPG or PPO", train, {"algorithm": lrl.SAC, "env": Match}, *algorithms("DQN", "DDPG", "PPO")),
    case("Use MAPPO or MADDPG", train, {"algorithm": lrl.VDN, "env": Team}, *algorithms("MAPPO", "MADDPG")),
    case(
        "finite bounds, or use PPO", train, {"algorithm": lrl.TD3, "env": UNBOUNDED}, {"env": Aim}, *algorithms("PPO")
    ),
    case("use distribution='normal'", train, {"env": UNBOUNDED, "distribution": "beta"}, {"distribution": "normal"}),
    case(
        "Use 'categorical' or 'auto'",
        train,
        {"env": Match, "distribution": "beta"},
        *either("distribution", "categorical", "auto"),
    ),
    case(
        "Lower batch_size, or raise num_envs or rollout_steps",
        train,
        {"batch_size": 16},
        {"batch_size": 8},
        {"num_envs": 4},
        {"rollout_steps": 8},
    ),
    case(r"whole run .* Lower it", train, {"algorithm": lrl.SAC, "prefill_frames": 24}, {"prefill_frames": 8}),
    case("Set replay_size to at least 24", train, {"algorithm": lrl.SAC, "replay_size": 2}, {"replay_size": 24}),
    case("Pass baseline=True with it", train, {"algorithm": lrl.REINFORCE, "critic": NET}, {"baseline": True}),
    case(
        "Give epsilon_end a small positive value",
        partial(train, lrl.DQN, env=Match, epsilon_decay="exponential"),
        {"epsilon_end": 0},
        {"epsilon_end": 0.01},
    ),
    case("multiple of num_heads", partial(lrl.DecisionTransformer, hidden_size=8), {"num_heads": 3}, {"num_heads": 2}),
    given("Did you mean 'gamma'", lambda x: train(**{x: 0.5}), "gama", "gamma"),
    given(
        r"such as functools\.partial",
        lambda x: train(optimizer=[x]),
        lambda weights: SGD(weights, lr=0.1),
        partial(SGD, lr=0.1),
    ),
    case("Set it through the constructor", warmed_up, {"assigned": {"warmup": 0.5}}, {"assigned": {}, "warmup": 0.5}),
    case("Try a lower lr", partial(train, update_epochs=2), {"lr": 1e30}, {"lr": 0.01}),
    case("rewards of a smaller scale", train, {"algorithm": lrl.TD3, **paying(1e30)}, {"reward_scale": 1e-30}),
    case("Mend the env", train, paying(np.nan), paying(1.0)),
)
def test_advice_on_algorithms(message, call, refused, mended):
    follow(message, call, refused, mended)


MEMORY = {"actor": lrl.GRU(4)}


@pytest.mark.slow
@follows(
    case("unless schedule is 'step'", train, {"lr_factor": 0.5}, {"schedule": "step"}),
    case("unless noise is 'ou'", partial(train, lrl.DDPG), {"ou_theta": 0.5}, {"noise": "ou"}),
    case("unless noise is 'ou'", partial(train, lrl.TD3), {"ou_theta": 0.5, "noise": "gaussian"}, {"noise": "ou"}),
    case("unless prioritized is on", partial(train, lrl.SAC), {"priority_beta": 0.9}, {"prioritized": True}),
    case("with a target_interval", partial(train, lrl.SAC, tau=0.5), {"target_interval": 3}, {"target_interval": None}),
    case("unless replay_storage is", partial(train, lrl.SAC), {"replay_folder": "."}, {"replay_storage": "memmap"}),
    case("without a network that has memory", partial(train, lrl.SAC), {"burn_in": 1}, MEMORY),
    case("its critic has memory", partial(train, lrl.SAC, **MEMORY), {"critic_memory_lr": 0.1}, {"critic": lrl.GRU(4)}),
    case("its critic has memory", partial(train, lrl.TD3), {"critic_head": lrl.MLP([4])}, {"critic": lrl.GRU(4)}),
    *(
        case(
            "critic_head must be an MLP",
            partial(train, lrl.TD3, critic=lrl.GRU(4)),
            {"critic_head": head},
            {"critic_head": lrl.MLP([128, 128], layer_norm=True)},
        )
        for head in (lrl.GRU(4), lrl.CNN(), lrl.MLP, lrl.MLP([4], batch_norm=True))
    ),
    case("without a network that has memory", train, {"sequence_length": 2}, MEMORY),
    case(
        "unless the policy is a Normal", train, {"initial_std": 0.5, "distribution": "beta"}, {"distribution": "auto"}
    ),
    case("unless the policy is a Normal", partial(train, lrl.REINFORCE, initial_std=0.5), {"env": Match}, {"env": Aim}),
    case("without baseline=True", partial(train, lrl.REINFORCE), {"critic_lr": 0.1}, {"baseline": True}),
    case(
        "while learn_temperature is off",
        partial(train, lrl.SAC, target_entropy=-1.0),
        {"learn_temperature": False},
        {"learn_temperature": True},
    ),
)
def test_advice_on_arguments_that_do_nothing(message, call, refused, mended):
    follow(message, call, refused, mended)


class Own(lrl.Network):
    def __init__(self, module):
        self.module = module

    def build(self, input_size):
        return self.module


def grid():
    return [nn.Linear(2, 4), nn.Unflatten(1, (2, 2))]


def imitating(options):
    class Imitating(lrl.OffPolicyAlgorithm):
        def build_networks(self, spaces):
            self.actors = Actors(StochasticActor(group, NET, **options(self)) for group in spaces.groups)

        def group_loss(self, actor, critics, step):
            return step.mean(step.outputs(actor.tower).square().sum(-1, keepdim=True))

    return train(Imitating, encoder=NET)


class Summing(lrl.Memory):
    state_size = 2

    def forward(self, inputs, state, is_init):
        sums = [state := state * ~is_init[:, time] + inputs[:, time] for time in range(inputs.shape[1])]
        return torch.stack(sums, 1), state


def learning_by(method):
    def build_networks(self, spaces):
        self.actors = Actors(StochasticActor(group, NET, **self.actor_options) for group in spaces.groups)

    def shrink(self, *given):
        return sum(weights.square().sum() for weights in self.parameters())

    train(type("Mine", (lrl.OffPolicyAlgorithm,), {"build_networks": build_networks, method or "unused": shrink}))


def trailing(add):
    model = built(replaying())
    model.extra = nn.Linear(2, 2)
    model.targets.update({"extra": Target(model.extra)} if add else {})
    assert toys.same_weights(model.target_of(model.extra), model.extra)


def acting_with(make):
    return lambda x: train(actor=make(x))


@follows(
    given(r"such as \[64, 64\]", acting_with(lrl.MLP), 64, [64, 64]),
    given(r"\[channels, kernel size, stride\]", lambda x: built(ppo(actor=lrl.CNN(x)), Lamp), [[4, 3]], [[4, 3, 1]]),
    given("Use smaller kernels", lambda x: built(ppo(actor=lrl.CNN([[4, x, 1]])), Lamp), 9, 3),
    given(r"such as MLP\(\[64\]\)", acting_with(lambda x: lrl.GRU(4, before=x)), lrl.GRU(4), lrl.MLP([64])),
    case(r"such as MLP\(\[64, 64\]\) or GRU", train, {"actor": nn.Linear}, {"actor": lrl.MLP([64, 64])}, MEMORY),
    case("Use MLP here", train, {"actor": lrl.CNN()}, {"actor": NET}),
    given("also above an encoder", lambda x: built(ppo(encoder=lrl.CNN([[4, 3, 1]]), actor=x), Lamp), lrl.CNN(), NET),
    given("subclass Memory if it has a state", acting_with(Own), nn.GRU(2, 4), Summing()),
    given("must define group_loss, or loss", learning_by, None, "group_loss", "loss"),
    given("must return a torch.nn.Module", acting_with(Own), None, nn.Linear(2, 4)),
    given("End it with nn.Flatten", acting_with(lambda x: nn.Sequential(*grid(), *x)), [], [nn.Flatten()]),
    case(
        "Size its first layer", train, {"actor": nn.Linear(3, 4)}, *either("actor", nn.Linear(2, 4), nn.LazyLinear(4))
    ),
    given(r"with \*\*self.actor_options", imitating, lambda self: {}, lambda self: self.actor_options),
    given("Add a Target of it to self.targets", trailing, False, True),
)
def test_advice_on_networks(message, call, refused, mended):
    follow(message, call, refused, mended)


@follows(
    case("Lower it", train, {"eval_episodes": 10**400}, {"eval_episodes": 3}),
    case("Lower it", partial(train, lrl.REINFORCE), {"episodes_per_update": 1e12}, {"episodes_per_update": 1}),
    case("Lower context_length", clone, {"context_length": 1e9}, {"context_length": 2}),
    case("Lower rollout_steps", train, {"rollout_steps": 1e12}, {"rollout_steps": 4}),
    case("Lower batch_size", partial(train, lrl.TD3), {"batch_size": 1e12}, {"batch_size": 4}),
    case("Lower n_steps", partial(train, lrl.TD3), {"n_steps": 1e12}, {"n_steps": 2}),
    case("Lower replay_size", partial(train, lrl.TD3), {"replay_size": 1e15}, {"replay_size": 100}),
    case("Lower one of them", clone, {"batch_size": 1e12}, {"batch_size": 4}),
    given("Use fewer or narrower layers", acting_with(lrl.MLP), [10**6] * 2, [4] * 2),
    given(r"Use fewer\.", acting_with(lambda x: lrl.GRU(1, num_layers=x)), 1001, 2),
)
def test_advice_on_sizes(message, call, refused, mended):
    follow(message, call, refused, mended)


def test_a_replay_that_is_too_large_for_the_memory_or_one_disk_fits_on_another(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr("lightning_rl.replay.storage.free_memory", lambda: 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=100) if folder == "full" else usage)
    replay, on_disk = partial(train, lrl.TD3), {"replay_storage": "memmap"}
    follow("use replay_storage='memmap'", replay, {}, [on_disk])
    follow("use another replay_folder", replay, on_disk | {"replay_folder": "full"}, [{"replay_folder": "roomy"}])


def loop(module, model):
    assert next(module.batches(model.build(module.spaces), max_steps=1)) is not None


FILMED = partial(train, env="Pendulum-v1", env_kwargs={}, max_episode_steps=2, default_root_dir="run")
NO_END = {"total_frames": None, "frames_per_epoch": 8}
SEEN = [{"observations": np.zeros((3, 3)), "actions": [0.5, 1.0, 1.5], "rewards": np.zeros(3)}]
PENDULUM = {"eval_env": "Pendulum-v1", "eval_max_episode_steps": 2, "eval_episodes": 1}


@pytest.mark.slow
@follows(
    case("Give total_frames, or", train, NO_END, {"total_frames": 8}, {"max_steps": 1}, {"max_epochs": 1}),
    case("Set max_steps", clone, {"max_steps": -1}, {"max_steps": 1}),
    case("Use 32, 'bf16-mixed' or", train, {"precision": 64}, *either("precision", 32, "bf16-mixed", "16-mixed")),
    case("Give a number of batches", train, {"val_check_interval": 0.5}, {"val_check_interval": 4}),
    case("Give a number of batches", train, {"limit_train_batches": 0.5}, {"limit_train_batches": 4}),
    case("Remove it, and set", train, {"callbacks": [BatchSizeFinder()]}, {"callbacks": [], "batch_size": 2}),
    case("Choose another default_root_dir", train, {"default_root_dir": f"{__file__}/run"}, {"default_root_dir": "a"}),
    given("RolloutDataModule. Pass one", lambda x: toys.trainer().fit(ppo(), x), [torch.zeros(1)], data()),
    given("TrajectoryDataModule, not a", lambda x: fit(lrl.BC(NET), x, max_steps=1), data(), log(table())),
    case("Use stepping='subprocess'", train, {"num_workers": 2}, {"num_workers": 0, "stepping": "subprocess"}),
    case(
        "a multiple of num_workers",
        partial(train, lrl.TD3, collector=Collector),
        {"num_workers": 3},
        {"num_workers": 1},
    ),
    case(
        "Let it keep total_frames=-1",
        train,
        {"collector": lambda *given, total_frames, **sizes: Collector(*given, total_frames=8, **sizes)},
        {"collector": Collector},
    ),
    case(
        "Let it keep every entry",
        train,
        {"collector": partial(Collector, postproc=lambda batch: batch.exclude("is_init"))},
        {"collector": Collector},
    ),
    case("Leave num_envs out", partial(train, env=pair, env_kwargs={}), {"num_envs": 3}, {"num_envs": None}),
    case("must be a dict of keyword", train, {"env_kwargs": "length=3"}, {"env_kwargs": {"length": 3}}),
    case("a low and a higher return", clone, {"reference_returns": [5, 1]}, {"reference_returns": [1, 5]}),
    given(r"build\(data.spaces\)", lambda x: ppo().build(x).policy(), data(), data().spaces),
    given("Fit it, or call model.build", lambda x: x().policy(), ppo, train, lambda: built(ppo())),
    given("iterate over data.batches", lambda x: x(data()), lambda x: x.train_dataloader(), lambda x: loop(x, ppo())),
    given(
        "Give the DataModule an eval_env",
        lambda x: toys.trainer().predict(lrl.BC(NET), lrl.TrajectoryDataModule(SEEN, **x)),
        {},
        PENDULUM,
    ),
    given(
        "LogVideos needs an env to film",
        lambda x: fit(
            lrl.BC(NET),
            lrl.TrajectoryDataModule(SEEN, **x),
            root="run",
            logger=True,
            max_steps=1,
            callbacks=[lrl.LogVideos()],
        ),
        {},
        PENDULUM,
    ),
    given(
        "Keep the default logger, or add a TensorBoardLogger",
        lambda x: FILMED(callbacks=[lrl.LogVideos()], logger=x()),
        lambda: CSVLogger("csv"),
        lambda: True,
        lambda: [CSVLogger("csv"), TensorBoardLogger("board")],
    ),
    case(
        "Give client_env_kwargs, as",
        federate,
        {"client_env_kwargs": None},
        {"client_env_kwargs": [{}, {}]},
        {"env": [Aim, Aim]},
    ),
    given("must be a list of dicts", lambda x: federate(client_env_kwargs=x), {"length": [1, 2]}, [{"length": 1}] * 2),
    case("Make them equal", federate, {"env": [Aim] * 3}, {"client_env_kwargs": [{}] * 3}),
    case(
        "needs a held_out_env",
        federate,
        {"env": [Aim, partial(Aim)], "held_out_env_kwargs": [{}]},
        {"held_out_env": Aim},
    ),
    given(r"Pass Federated\(DDPG\(\)\)", federate, replaying, lambda: lrl.Federated(replaying())),
    given(
        r"one client: data.clients\[0\]",
        lambda x: loop(x(lrl.FederatedDataModule([Aim], total_frames=24)), replaying()),
        lambda module: module,
        lambda module: module.clients[0],
    ),
)
def test_advice_on_the_data_and_the_trainer(message, call, refused, mended):
    follow(message, call, refused, mended)


def two_ranks_for_one_client():
    with pytest.raises(lrl.UsageError, match=r"2 processes cannot share 1 clients\. Use fewer devices"):
        fit(lrl.Federated(replaying(), 2), lrl.FederatedDataModule([Aim], total_frames=24), devices=2)


@pytest.mark.slow
def test_fewer_devices_can_share_the_clients():
    assert on_ranks(two_ranks_for_one_client)[0] == [0, 0]
    federate(client_env_kwargs=[{}])


def test_advice_on_episodes_that_do_not_end(monkeypatch):
    monkeypatch.setattr("lightning_rl.data.collector.LONGEST_EPISODE", 20)
    monkeypatch.setattr("lightning_rl.data.playing.LONGEST_UNLIMITED_EPISODE", 20)
    whole_episodes = partial(train, lrl.REINFORCE, env=Endless, eval_max_episode_steps=2)
    follow("Set max_episode_steps", whole_episodes, {}, [{"max_episode_steps": 5}])
    follow("Choose one with eval_max_episode_steps", train, {"env": Endless}, [{"eval_max_episode_steps": 30}])


def test_a_constant_taken_off_a_column_brings_back_what_32_bits_lost():
    def values(frame):
        read = log(frame).trajectories
        return len(np.unique(read.observations[()][:, 0])), "Subtract a constant" in " ".join(read.notes)

    frame = table().assign(inside=1.7e9 + np.arange(60))
    assert values(frame) == (1, True) and values(frame.assign(inside=frame.inside - 1.7e9)) == (60, False)


ROW = {"inside": 20.0, "outside": 5.0}
ROBOTS = {"robot_0": [0, 0], "robot_1": [0, 0]}


def by_name(rows):
    return lrl.BC(NET).build(log(table()).spaces).policy()(rows)


def stepping_copies(transform):
    module = built(ppo(**MEMORY), "Pendulum-v1").policy().as_module()
    env = GymEnv("Pendulum-v1").append_transform(transform)
    step = env.reset()
    for _ in range(3):
        step = env.step_mdp(env.step(module(step).clone()))


def scored_on(names):
    other = log(table(seed=1), columns={"observations": names, "actions": "valve"})
    toys.trainer().test(clone(), other, verbose=False)


def transformer():
    return built(lrl.DecisionTransformer(2, hidden_size=8, num_layers=1)).policy()


def larger_team(**arguments):
    return train(lrl.MAPPO, env=Team, eval_env_kwargs={"n": 3}, **arguments)


@follows(
    given("It needs inside, outside", by_name, {"inside": 1}, ROW),
    given("Keep one of them", by_name, pd.Series([1, 2, 3], [*ROW, "inside"]), pd.Series([1, 2], [*ROW])),
    given("Give a number", by_name, ROW | {"inside": "warm"}, ROW),
    given("It needs inside", by_name, table()[["inside"]].to_records()[0], table().to_records()[0]),
    given("Give at least one", by_name, table()[:0], table()[:1]),
    given("dicts over the live agents", lambda x: built(lrl.MAPPO(), Team).policy()(x), [0, 0], ROBOTS),
    given("dicts with an entry for each", lambda x: built(lrl.MAPPO(), Team).value_of(x), [0, 0], ROBOTS),
    given("a name like those of one group", lambda x: built(lrl.MAPPO(), Team).policy()({x: [0, 0]}), "ann", "robot_7"),
    case("shared parameters and no agent ids", larger_team, {"agent_ids": True}, {"agent_ids": False}),
    case("shared parameters and no", larger_team, {"share_parameters": False}, {"share_parameters": True}),
    given("Give columns: {observations: .'inside', 'outside'", scored_on, ["outside", "inside"], [*ROW]),
    given(r"Append torchrl.envs.InitTracker", stepping_copies, Compose(), InitTracker()),
    given("one flag for each env", lambda x: built(ppo()).policy().reset(x), 3, np.array([True, False])),
    given("Did you mean 'target_return'", lambda x: transformer().reset(**{x: 1}), "target_retrun", "target_return"),
    given(
        "or one for each of the 2", lambda x: transformer().reset([True, True], target_return=x), [1, 2, 3], 1, [1, 2]
    ),
    given(
        "a row for each of the 2",
        lambda x: built(ppo(), partial(OneLegal, n=3)).policy()(np.zeros((2, 1)), action_mask=np.ones(x)),
        (3, 3),
        (2, 3),
    ),
    given("needs 3: one for each", lambda x: built(ppo(), Match).policy()(2, action_mask=[1] * x), 2, 3),
    given("Leave the actions out", lambda x: built(ppo()).value_of([0, 0], x), [3, 0], None),
    given("needs the actions", lambda x: built(ppo()).log_prob_of([0, 0], x), None, [3, 0]),
    given("for each of the 2 obs", lambda x: built(ppo()).log_prob_of([[0, 0]] * 2, [[3, 0]] * x), 3, 2),
    given("only with baseline=True", lambda x: built(lrl.REINFORCE(baseline=x)).value_of([0, 0]), False, True),
    given("must end in .onnx, or in .pt2", lambda x: lrl.export_policy(built(ppo()), x), "policy.zip", "policy.pt2"),
    given("each group at least one run", lambda x: draw_curves(Panel({"a": x})), [], [([1], [2])]),
    given("Drop the other points and sort", lambda x: as_curve(*x), ([2, 1, 3], [5, 4, np.nan]), ([1, 2], [4, 5])),
    given("as many x as y", lambda x: as_curve([1, 2], x), [1], [1, 2]),
    given("one per seed", estimate, [[1, 2]], [1, 2]),
)
def test_advice_on_using_a_model(message, call, refused, mended):
    follow(message, call, refused, mended)


WITH_WEIGHTS = "Undo the change, or start a new run from its weights with initial_weights"
WITHOUT = "Undo the change, or start a new run without ckpt_path"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "advice"),
    [
        ({}, {"reward_scale": 9}, WITH_WEIGHTS),
        ({}, {"action_repeat": 2}, WITH_WEIGHTS),
        ({}, {"critic": lrl.MLP([9])}, WITH_WEIGHTS),
        ({}, {"optimizer": [partial(SGD)]}, WITH_WEIGHTS),
        ({}, {"env": partial(Aim, high=(9, 9))}, WITH_WEIGHTS),
        ({"algorithm": lrl.DDPG}, {"algorithm": lrl.TD3}, WITH_WEIGHTS),
        ({}, {"algorithm": lrl.SAC}, WITH_WEIGHTS),
        ({"algorithm": lrl.SAC}, {"replay_size": 300}, WITH_WEIGHTS),
        (
            {"optimizer": [None, partial(OneCycleLR, max_lr=0.01, total_steps=99)]},
            {"optimizer": [None, partial(OneCycleLR, max_lr=0.02, total_steps=99)]},
            WITH_WEIGHTS,
        ),
        ({}, {"frame_stack": 2}, WITHOUT),
        ({}, {"actor": lrl.MLP([9])}, WITHOUT),
        ({}, {"actor": lrl.MLP([8], "gelu")}, WITHOUT),
        ({}, {"observation_scaling": "none"}, WITHOUT),
        ({}, {"env": Match}, WITHOUT),
    ],
)
def test_a_refused_resume_names_initial_weights_only_where_they_fit(before, after, advice):
    train(**before, default_root_dir="run")
    anew = {"ckpt_path": None, "initial_weights": str(LAST) if advice == WITH_WEIGHTS else None}
    follow(advice, train, before | after | {"ckpt_path": LAST}, [anew])
    assert train(**before, ckpt_path=LAST, total_frames=24).frames == 24
    if advice == WITHOUT:
        with pytest.raises(lrl.UsageError, match=r"Use the same actor network|Give this model observation_scaling"):
            train(**after, initial_weights=str(LAST))
        train(initial_weights=str(LAST))


def test_advice_on_checkpoints():
    model = train(default_root_dir="run")
    model.trainer.save_checkpoint("weights.ckpt", weights_only=True)
    torch.save({}, "other.ckpt")
    Path("text.ckpt").write_text("words")
    Path("cut.ckpt").write_bytes(LAST.read_bytes()[:-99])
    checkpoint = torch.load(LAST)
    del checkpoint["state_dict"]["actors.0.log_std"]
    torch.save(checkpoint, "odd.ckpt")
    del checkpoint["state_dict"]
    torch.save(checkpoint, "empty.ckpt")
    for message, refused, *mended in [
        ("Use best.ckpt or last.ckpt", "other.ckpt", BEST, LAST),
        ("Use best.ckpt or last.ckpt", "text.ckpt", BEST, LAST),
        ("keeps its own in checkpoints/", "run/last.ckpt", LAST),
        ("Copy it again", "cut.ckpt", shutil.copy(LAST, "again.ckpt")),
        ("own arguments.* Use another checkpoint", "odd.ckpt", BEST),
        ("its model. Use another checkpoint", "empty.ckpt", BEST),
    ]:
        follow(message, lrl.load_policy, {"checkpoint": refused}, either("checkpoint", *mended))
    loaders = {"load": lrl.SAC.load_from_checkpoint}, [{"load": lrl.load_model}]
    follow("Open it with lightning_rl.load_model", lambda load: load(LAST), *loaders)
    ways = [{"ckpt_path": LAST}, {"ckpt_path": None, "initial_weights": "weights.ckpt"}]
    follow("Resume from last.ckpt, or use initial_weights", train, {"ckpt_path": "weights.ckpt"}, ways)
    wider = {"module": data(partial(Aim, high=(9, 9))), "model": model}
    follow("Make a new model, and give it", fit, wider, [{"model": ppo(initial_weights=str(LAST))}])


@pytest.mark.parametrize(("base", "part"), [(lrl.PPO, lambda x: x), (lrl.MLP, lambda x: x["init_args"]["actor"])])
def test_a_class_that_a_checkpoint_names_serves_once_it_is_imported(base, part, monkeypatch):
    model, name = train(default_root_dir="run"), f"later_{base.__name__}"
    checkpoint = torch.load(LAST)
    part(checkpoint["lightning_rl"]["model"])["class_path"] = f"{name}.Mine"
    torch.save(checkpoint, LAST)
    Path(f"{name}.py").write_text(f"import lightning_rl\nclass Mine(lightning_rl.{base.__name__}): pass")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(lrl.UsageError, match="Import that class first"):
        lrl.load_model(LAST)
    __import__(name)
    assert toys.same_weights(lrl.load_model(LAST), model)


def test_a_stopped_script_goes_on_with_the_line_that_it_printed(monkeypatch):
    said, model = [], ppo()
    monkeypatch.setattr("lightning_rl.training.signals.rank_zero_info", said.append)
    with pytest.raises(SystemExit):
        fit(ppo(), root="it's a run", callbacks=[At(1, 1)])
    exec(said[0].partition("Go on with: ")[2], {"trainer": toys.trainer(), "model": model, "data": data()})
    fit(whole := ppo())
    assert toys.same_weights(model, whole)
