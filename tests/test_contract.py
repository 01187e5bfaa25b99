"""What every algorithm promises."""

import functools
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_rl as lrl
import lightning_rl.algorithms
from lightning_rl.tensors import flatten
from tests import runs, toys
from tests.cases import (
    AIM,
    ALGORITHMS,
    CASES,
    WITH_NETWORK,
    online,
    outcome,
    play,
    train,
    train_with_stops,
)
from tests.processes import on_ranks

every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Give a case's model, Trainer and last checkpoint, from a run that was never stopped."""

    @functools.cache
    def run(name):
        root = tmp_path_factory.mktemp(name)
        return *train(CASES[name], root=root), root / "checkpoints/last.ckpt"

    return run


def test_every_algorithm_is_under_contract():
    assert set(ALGORITHMS) == {*lightning_rl.algorithms.__all__, "Federated"}


@pytest.mark.slow
@every_case
def test_the_seed_alone_decides_the_weights(name, unbroken):
    expected = unbroken(name)[0]
    torch.manual_seed(99)
    assert toys.same_weights(train(CASES[name])[0], expected)
    assert not toys.same_weights(*(train(CASES[name], seed=seed, max_steps=1)[0] for seed in (0, 1)))


@pytest.mark.slow
@every_case
@pytest.mark.filterwarnings("error:The episodes in progress", "error:The replay", "error:The run had")
def test_stopping_and_resuming_is_exact(name, unbroken):
    assert toys.same_weights(outcome(*train_with_stops(CASES[name])), outcome(*unbroken(name)[:2]))


@pytest.mark.slow
@every_case
def test_gradients_accumulate_also_across_a_stop(name, monkeypatch):
    case, batches = replace(CASES[name], batches_share_a_round=False), []
    finish = lrl.Algorithm.finish_batch
    monkeypatch.setattr(lrl.Algorithm, "finish_batch", lambda *given: batches.append(finish(*given)))
    model, fitter = train(case, accumulate_grad_batches=3)
    assert len(batches) / 3 <= model.updates <= len(batches) / 2
    assert toys.same_weights(outcome(*train_with_stops(case, accumulate_grad_batches=3)), outcome(model, fitter))


@pytest.mark.slow
@every_case
def test_bf16_trains_full_precision_weights(name, unbroken):
    model, fitter = train(CASES[name], precision="bf16-mixed")
    assert all(weights.dtype == torch.float32 and weights.isfinite().all() for weights in model.parameters())
    assert fitter.callback_metrics["eval/return"].isfinite()
    assert not toys.same_weights(model, unbroken(name)[0])


@pytest.mark.slow
@every_case
def test_fast_dev_run_makes_one_step_and_writes_nothing(name):
    model, fitter = train(CASES[name], fast_dev_run=True, root="run", logger=True)
    assert fitter.global_step == 1 <= model.updates and "eval/return" in fitter.callback_metrics
    assert not list(Path().iterdir())


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
