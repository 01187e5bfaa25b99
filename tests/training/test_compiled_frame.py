"""Storing, sampling, priorities and targets go through graphs, and give what eager code does."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile.parts import PARTS
from lightning_rl.networks.modes import TRACING
from lightning_rl.networks.target import Target
from lightning_rl.replay.buffer import Replay
from lightning_rl.training import steps
from tests import runs
from tests.compiling import AIM, GRU, MEMORY, MODELS, NET, assert_same_as_eager, fit
from tests.toys import Lamp, Match, Shifts, same_weights

pytestmark = pytest.mark.slow

SMALL = {"batch_size": 8, "replay_size": 40}  # The ring goes round.
FRAMES = {
    "n_steps": (partial(lrl.SAC, NET, NET, n_steps=3, **SMALL), AIM),
    "priorities": (partial(lrl.TD3, NET, NET, prioritized=True, **SMALL), AIM),
    "running": (partial(lrl.DDPG, NET, NET, observation_scaling="running", noise="ou", **SMALL), AIM),
    "copies": (partial(lrl.DQN, NET, target_interval=3, updates_per_frame=1, **SMALL), Lamp),
    "atoms": (partial(lrl.DQN, NET, atoms=5, updates_per_frame=0.5, **SMALL), Match),
    "memory": (partial(lrl.TD3, GRU, GRU, prioritized=True, **MEMORY), AIM),
    "agents": (partial(lrl.MADDPG, NET, NET, n_steps=2, **SMALL), Shifts),
}


@pytest.mark.parametrize("name", FRAMES)
def test_every_part_of_a_frame_stays_in_a_graph_and_gives_the_eager_weights_and_replay(name, traced_only):
    eager, compiled = assert_same_as_eager(*FRAMES[name])
    assert compiled.compiled_parts.in_use == set(PARTS)
    assert_close(compiled.replay_state(), eager.replay_state(), atol=1e-4, rtol=1e-3)


def test_the_critics_stored_memory_keeps_the_casts_of_mixed_precision(traced_only):
    eager, compiled = assert_same_as_eager(*FRAMES["memory"], precision="bf16-mixed", max_steps=2)
    assert_close(compiled.replay_state()["rows"], eager.replay_state()["rows"], atol=1e-6, rtol=1e-5)


def test_a_really_compiled_frame_gives_the_eager_weights_and_replay():
    make = partial(lrl.SAC, NET, NET, n_steps=2, prioritized=True, observation_scaling="running", **SMALL)
    eager, compiled = assert_same_as_eager(make, AIM)
    assert compiled.compiled_parts.in_use == set(PARTS)
    assert_close(compiled.replay_state(), eager.replay_state(), atol=1e-4, rtol=1e-3)


def test_demonstrations_and_their_priorities_join_the_graph(traced_only):
    rng = np.random.default_rng(0)
    spaces = runs.data().spaces.groups[0]
    log = {
        "observations": rng.uniform(-1, 1, (30, spaces.observation[0].size)).astype(np.float32),
        "actions": rng.uniform([2, -0.1], [6, 0], (30, 2)).astype(np.float32),
        "rewards": rng.normal(size=30),
        "terminals": np.arange(30) % 10 == 9,
    }
    models = [runs.replaying(lrl.SAC, prioritized=True, compile=on) for on in (False, True)]
    for model in models:
        runs.fit(model, runs.data(demonstrations=log))
    assert models[1].compiled_parts.in_use == set(PARTS)
    assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)
    assert_close(*(model.replay_state()["log"] for model in models), atol=1e-4, rtol=1e-3)


def test_python_reads_one_batch_for_each_of_lightnings_steps_and_does_no_more(traced_only, monkeypatch):
    monkeypatch.setattr(steps, "LONGEST_STEP", math.inf)
    calls = Counter()

    def count(owner, name):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.update([] if TRACING.get() else [name]) or own(*given))

    for name in ("extend", "gather", "_set_priorities"):
        count(Replay, name)
    count(Target, "follow")
    fitter = fit(FRAMES["priorities"][0](compile=True), AIM, log_every_n_steps=1000)
    assert (fitter.global_step, +calls) == (36, {"gather": 3})  # One step for each epoch.


@pytest.mark.parametrize("name", [*FRAMES, "ppo"])
def test_a_run_resumes_exactly_from_within_a_round(name, traced_only):
    make, env = (FRAMES | MODELS)[name]
    whole = fit(make(compile=True), env).model
    fit(make(compile=True), env, default_root_dir="run", max_steps=5)
    assert same_weights(fit(make(compile=True), env, runs.LAST).model, whole)


class Passive(LambdaCallback):
    compile_safe = True
    every_update = False


def test_what_a_hook_keeps_is_not_overwritten_and_the_bar_counts_every_update(traced_only, monkeypatch):
    monkeypatch.setattr(steps, "LONGEST_STEP", math.inf)
    seen = []

    def keep(trainer, model, outputs, batch, batch_idx):
        loss = model.recorded["loss/total"]
        seen.append((batch_idx, trainer.global_step, loss, loss.item()))

    runs.fit(runs.ppo(compile=True), callbacks=[Passive(on_train_batch_end=keep)], log_every_n_steps=4, max_epochs=1)
    assert [(first, last) for first, last, *_ in seen] == [(0, 4), (4, 8), (8, 12)]
    assert [loss.item() for *_, loss, _ in seen] == [then for *_, then in seen]


class Keeping(lrl.SAC):
    compile_safe = True

    def prepare(self, rollout):
        self.kept = [*getattr(self, "kept", []), rollout]
        return super().prepare(rollout).set("own", torch.ones(()))


def test_an_overridden_hook_is_given_rollouts_and_rounds_of_its_own(traced_only):
    model = runs.fit(runs.replaying(Keeping, compile=True)).model
    assert len({rollout["action"].sum().item() for rollout in model.kept}) == 9
    plain = runs.fit(runs.replaying(lrl.SAC)).model
    assert "own" not in plain.prepare(model.kept[0])


def test_a_kl_limit_stops_a_compiled_round_where_it_stops_an_eager_one(traced_only):
    make = partial(MODELS["ppo"][0], target_kl=1e-4, lr=0.01, update_epochs=4)
    _, compiled = assert_same_as_eager(make, AIM)
    assert compiled.updates < 3 * 8
