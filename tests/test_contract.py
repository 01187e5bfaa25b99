"""What every algorithm promises. A new one joins by a line in `ALGORITHMS`."""

import functools
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_rl as lrl
import lightning_rl.algorithms
from lightning_rl.tensors import flatten
from tests import runs, toys
from tests.processes import on_ranks

AIM, MATCH = functools.partial(toys.Aim, length=7), functools.partial(toys.Match, length=7)
AIMING_TEAM, MATCHING_TEAM = (functools.partial(toys.Team, env) for env in (AIM, MATCH))
ON_POLICY = {"rollout_steps": 4, "batch_size": 4, "update_epochs": 2, "sequence_length": 2}
# The replay wraps around, and statistics are running ones, so that both have to be saved and shared.
REPLAY = {"rollout_steps": 4, "batch_size": 4, "prefill_frames": 16, "updates_per_frame": 0.5, "replay_size": 48}
REPLAY |= {"sequence_length": 2, "burn_in": 1, "observation_scaling": "running", "schedule": "cosine"}
CLIENT = REPLAY | {"observation_scaling": "bounds", "prefill_frames": 8}
LOGGED = {"batch_size": 4, "sequence_length": 2, "burn_in": 1, "schedule": "cosine"}
TRANSFORMER = {"hidden_size": 8, "num_layers": 1, "context_length": 3, "max_timestep": 8, "batch_size": 4}


def online(env, seed, ranks):
    return runs.data(env, env_kwargs={}, seed=seed, total_frames=72 * ranks, frames_per_epoch=24 * ranks), {}


def federation(env, seed, ranks):
    sizes = {"num_envs": 2, "total_frames": 48, "frames_per_epoch": 24, "eval_episodes": 1}
    return lrl.FederatedDataModule([env] * max(2, ranks), seed=seed, **sizes), {}


def offline(env, seed, ranks):
    generator, actions = np.random.default_rng(0), env().action_space
    actions.seed(0)
    log = [
        {
            "observations": generator.normal(size=(8, 2)).astype(np.float32),
            "actions": np.stack([actions.sample() for _ in range(7)]),
            "rewards": generator.normal(size=7),
        }
        for _ in range(6)
    ]
    return lrl.TrajectoryDataModule(log, env, seed=seed, updates_per_epoch=5, eval_episodes=2), {"max_steps": 15}


@dataclass(frozen=True)
class Case:
    """`make(network)` gives the model, and `source(env, seed, ranks)` its data and the Trainer's limits."""

    make: Callable
    env: Callable
    source: Callable = online
    takes_network: bool = True
    batches_share_a_round: bool = True
    steps_once: bool = True  # Whether a step of the Trainer is one update.
    network: lrl.Network = field(default_factory=lambda: lrl.MLP([8]))


ALGORITHMS = {
    "PPO": Case(lambda net: lrl.PPO(net, net, **ON_POLICY), AIM),
    "REINFORCE": Case(lambda net: lrl.REINFORCE(net, net, baseline=True), MATCH, batches_share_a_round=False),
    "DDPG": Case(lambda net: lrl.DDPG(net, net, noise="ou", **REPLAY), AIM),
    "TD3": Case(lambda net: lrl.TD3(actor=net, critic=net, prioritized=True, n_steps=2, **REPLAY), AIM),
    "SAC": Case(lambda net: lrl.SAC(actor=net, critic=net, **REPLAY), AIM),
    "XQC": Case(lambda net: lrl.XQC(net, net, atoms=11, **REPLAY), AIM, network=lrl.MLP([8], batch_norm=True)),
    "DQN": Case(lambda net: lrl.DQN(net, prioritized=True, target_interval=5, epsilon_frames=50, **REPLAY), MATCH),
    "MAPPO": Case(lambda net: lrl.MAPPO(net, net, **ON_POLICY), MATCHING_TEAM),
    "MADDPG": Case(lambda net: lrl.MADDPG(net, net, **REPLAY), AIMING_TEAM),
    "VDN": Case(lambda net: lrl.VDN(net, **REPLAY), MATCHING_TEAM),
    "QMIX": Case(lambda net: lrl.QMIX(net, **REPLAY), functools.partial(MATCHING_TEAM, state=True)),
    "BC": Case(lambda net: lrl.BC(net, context_length=3, batch_size=4), AIM, offline),
    "DecisionTransformer": Case(lambda _: lrl.DecisionTransformer(**TRANSFORMER), AIM, offline, takes_network=False),
    "IQL": Case(lambda net: lrl.IQL(net, net, prioritized=True, n_steps=2, **LOGGED), AIM, offline),
    "TD3BC": Case(lambda net: lrl.TD3BC(net, net, critic_penalty=0.1, **LOGGED), AIM, offline),
    "Federated": Case(lambda net: lrl.Federated(lrl.DDPG(net, net, **CLIENT), 2), AIM, federation, steps_once=False),
}
WITH_NETWORK = [name for name, case in ALGORITHMS.items() if case.takes_network]
CASES = ALGORITHMS | {
    f"{name}-recurrent": replace(ALGORITHMS[name], network=(lrl.GRU, lrl.LSTM)[number % 2](4, before=lrl.MLP([8])))
    for number, name in enumerate(WITH_NETWORK)
}
every_case = pytest.mark.parametrize("name", CASES)


def train(case, seed=0, ranks=1, **arguments):
    model, (module, limits) = case.make(case.network), case.source(case.env, seed, ranks)
    return model, runs.fit(model, module, **limits | {"devices": ranks} | arguments)


def outcome(model, fitter):
    """Return all that two equal runs have in common."""
    counts = {"step": fitter.global_step, "epoch": fitter.current_epoch}
    score = {"score": fitter.callback_metrics["eval/return"]}
    return model.state_dict() | score | {name: torch.tensor(count) for name, count in counts.items()}


def train_with_stops(case, **arguments):
    """Crash, which goes back to an epoch's end; resume and be told to stop within a round; resume again."""
    with pytest.raises(runs.CrashError):
        train(case, root="run", callbacks=[runs.At(1, 1, runs.crash)], **arguments)
    with pytest.raises(SystemExit):
        train(case, root="run", ckpt_path=runs.LAST, callbacks=[runs.At(1, 0)], **arguments)
    if case.batches_share_a_round and case.steps_once:
        assert "round" in torch.load(runs.LAST)["lightning_rl"]["run"]["ranks"][0]["stream"]
    return train(case, root="run", ckpt_path=runs.LAST, **arguments)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Give a case's model, Trainer and last checkpoint, from a run that was never stopped."""

    @functools.cache
    def run(name):
        root = tmp_path_factory.mktemp(name)
        return *train(CASES[name], root=root), root / "checkpoints/last.ckpt"

    return run


def test_every_algorithm_is_under_contract():
    assert set(ALGORITHMS) == set(lightning_rl.algorithms.__all__)


@every_case
def test_the_seed_alone_decides_the_weights(name, unbroken):
    expected = unbroken(name)[0]
    torch.manual_seed(99)
    assert toys.same_weights(train(CASES[name])[0], expected)
    assert not toys.same_weights(*(train(CASES[name], seed=seed, max_steps=1)[0] for seed in (0, 1)))


@every_case
@pytest.mark.filterwarnings("error:The episodes in progress", "error:The replay", "error:The run had")
def test_stopping_and_resuming_is_exact(name, unbroken):
    assert toys.same_weights(outcome(*train_with_stops(CASES[name])), outcome(*unbroken(name)[:2]))


@every_case
def test_gradients_accumulate_also_across_a_stop(name, monkeypatch):
    case, batches = replace(CASES[name], batches_share_a_round=False), []
    finish = lrl.Algorithm.finish_batch
    monkeypatch.setattr(lrl.Algorithm, "finish_batch", lambda *given: batches.append(finish(*given)))
    model, fitter = train(case, accumulate_grad_batches=3)
    assert len(batches) / 3 <= model.updates <= len(batches) / 2
    assert toys.same_weights(outcome(*train_with_stops(case, accumulate_grad_batches=3)), outcome(model, fitter))


@every_case
def test_bf16_trains_full_precision_weights(name, unbroken):
    model, fitter = train(CASES[name], precision="bf16-mixed")
    assert all(weights.dtype == torch.float32 and weights.isfinite().all() for weights in model.parameters())
    assert fitter.callback_metrics["eval/return"].isfinite()
    assert not toys.same_weights(model, unbroken(name)[0])


@every_case
def test_fast_dev_run_makes_one_step_and_writes_nothing(name):
    model, fitter = train(CASES[name], fast_dev_run=True, root="run", logger=True)
    assert fitter.global_step == 1 <= model.updates and "eval/return" in fitter.callback_metrics
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_a_network_of_the_users_own_trains_and_loads(name):
    watch = runs.Watch(lambda trainer, model, batch: trainer.global_step or model.policy().actors)
    model, _ = train(replace(CASES[name], network=runs.OwnNetwork()), root="run", callbacks=[watch])
    loaded = lrl.load_policy(runs.LAST).actors
    assert any(isinstance(layer, torch.nn.Softsign) for layer in loaded.modules())
    assert toys.same_weights(loaded, model.policy().actors)
    assert not any(map(torch.equal, watch.seen[0].parameters(), loaded.parameters()))


ACT_WITH_NO_ENV = """
import pickle, sys
import lightning_rl
jobs, actions = pickle.load(sys.stdin.buffer), {}
for name, (path, observations) in jobs.items():
    policy = lightning_rl.load_policy(path)
    assert not {"lightning", "torchrl", "tensordict", "torch._dynamo"} & sys.modules.keys(), name
    actions[name] = [policy(observation) for observation in observations]
assert "tests.toys" not in sys.modules
sys.stdout.buffer.write(pickle.dumps(actions))
"""


def play(policy, env):
    observations, actions = [env.reset(seed=5)[0]], []
    for _ in range(6):
        actions.append(policy(observations[-1]))
        observations.append(env.step(actions[-1])[0])
    return observations[:-1], actions


def test_checkpoints_act_the_same_in_a_new_process_with_no_env(unbroken):
    played = {name: play(unbroken(name)[0].policy(), case.env()) for name, case in CASES.items()}
    jobs = {name: (unbroken(name)[2], observations) for name, (observations, _) in played.items()}
    child = subprocess.run([sys.executable, "-c", ACT_WITH_NO_ENV], input=pickle.dumps(jobs), capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
    np.testing.assert_equal(pickle.loads(child.stdout), {name: actions for name, (_, actions) in played.items()})


def observed(trainer, model, batch):
    if hasattr(model, "clients"):
        batch = next(iter(model.clients.values())).model.experience.replay.storage
    return [values.tolist() for key, values in flatten(batch).items() if "observation" in key]


def train_cases(names, ranks):
    results = {}
    for name in names:
        watch = runs.Watch(observed)
        model, _ = train(CASES[name], ranks=ranks, callbacks=[watch])
        results[name] = ({key: values.numpy() for key, values in model.state_dict().items()}, watch.seen)
    return results


@pytest.mark.parametrize(("count", "names"), [(4, [*ALGORITHMS]), (2, [x for x in CASES if x not in ALGORITHMS])])
def test_ranks_with_different_experience_agree_on_weights_and_normalisers(count, names):
    statuses, ranks = on_ranks(train_cases, names, count, ranks=count)
    assert statuses == [0] * count
    for name in names:
        states, experience = zip(*(rank[name] for rank in ranks), strict=True)
        assert len(set(map(str, experience))) == count, name
        for state in states[1:]:
            np.testing.assert_equal(state, states[0], name)
        if CASES[name].source is online and CASES[name].env is AIM:
            counts = {int(seen) for key, seen in states[0].items() if key.endswith("moments.count")}
            assert counts == {72 * count} == {int(states[0]["frames"])}, name
