"""What both offline algorithms owe to Lightning and to the DataModule."""

import copy
import functools
import subprocess
import sys

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.fx.experimental.proxy_tensor import make_fx

import lightning_rl as lrl
from lightning_rl.networks.modes import TRACING
from lightning_rl.tensors import flatten, to_tensordict


@pytest.fixture(params=["transformer", "bc", "bc with context", "bc with memory"])
def make(request, small_transformer):
    return {
        "transformer": small_transformer,
        "bc": functools.partial(lrl.BC, lrl.MLP([8]), lr=0.02),
        "bc with context": functools.partial(lrl.BC, lrl.MLP([8]), 3, lr=0.02),
        "bc with memory": functools.partial(lrl.BC, lrl.GRU(8, dropout=0.1), 3, lr=0.02),
    }[request.param]


def started(model, source, **data):
    module = lrl.TrajectoryDataModule(source, seed=0, **data)
    return module, next(module.batches(model.build(module.spaces), max_steps=1))


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "accumulate"), [(3, 1), (5, 1), (3, 2)])
def test_a_resumed_run_ends_with_the_same_weights(stop, accumulate, make, logged, valve, fit, tmp_path):
    data = {"eval_env": valve, "eval_episodes": 1, "updates_per_epoch": 5}
    saver = ModelCheckpoint(tmp_path / "steps", "{step}", every_n_train_steps=stop, save_top_k=-1)
    whole, resumed = make(), make()
    fit(whole, logged(episodes=5), 8, data, callbacks=[saver], accumulate_grad_batches=accumulate)
    path = tmp_path / "steps" / f"step={stop}.ckpt"
    fit(resumed, logged(episodes=5), 8, data, path, accumulate_grad_batches=accumulate)
    assert resumed.updates == 8
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_bf16_learns_as_full_precision_does(make, logged, fit):
    log = logged(lambda level, seen, generator: 100 * seen[-1][1:])
    first = fit(make(), log, 1).callback_metrics["loss/validation"]
    assert fit(make(), log, 40, precision="bf16-mixed").callback_metrics["loss/validation"] < first / 3


def test_the_loss_is_one_graph_that_holds_for_other_batches(make, logged):
    model = make()
    module, batch = started(model, logged())
    flat, other = flatten(batch), list(module.batches(model, max_steps=3))[-1]
    model.eval()
    token = TRACING.set(True)
    try:
        graph = make_fx(lambda tensors: model.loss(to_tensordict(dict(zip(flat, tensors, strict=True)), batch.shape)))
        traced = graph(list(flat.values()))
    finally:
        TRACING.reset(token)
    assert model.loss(other) != model.loss(batch)
    torch.testing.assert_close(traced(list(flatten(other).values())), model.loss(other))


@pytest.mark.slow
def test_the_actor_exports_with_its_context_as_state(make, logged):
    model = make()
    started(model, logged())
    actor = model.policy().actors[0]
    sizes = {"observation": 2, "previous_reward": 1, **actor.memory, **dict.fromkeys(actor.settings, 1)}
    step = {name: torch.rand(2, size) for name, size in sizes.items()} | {"is_init": torch.ones(2, 1, dtype=torch.bool)}
    exported = torch.export.export(actor, (step, False)).module()
    for _ in range(4):
        outputs = actor(step, False)
        torch.testing.assert_close(exported(step, False), outputs)
        step |= {name: outputs[name] for name in actor.memory} | {"is_init": torch.tensor([[True], [False]])}


def test_statistics_come_from_the_training_split_only(make, logged):
    log, clean, spoiled = logged(), make(), make()
    train, held_out = started(clean, log, validation_fraction=0.25)[0].split
    assert len(held_out) == 15
    other = copy.deepcopy(log)
    for index in held_out:
        other[index]["observations"] += 500
        other[index]["rewards"] += 500
    started(spoiled, other, validation_fraction=0.25)
    torch.testing.assert_close(dict(spoiled.named_buffers()), dict(clean.named_buffers()))
    expected = np.concatenate([log[index]["observations"][:-1] for index in train]).mean(0, np.float64)
    np.testing.assert_allclose(clean.actor.encoder.moments.mean[-2:], expected, rtol=1e-5)


def test_images_and_nested_observations(make, fit):
    generator = np.random.default_rng(0)
    parts = {
        "camera": generator.integers(256, size=(6, 8, 8, 3), dtype=np.uint8),
        "joints": generator.normal(size=(6, 2)),
    }
    model = make(batch_size=2)
    fit(model, [{"observations": parts, "actions": [[0, 2], [1, 0]] * 3, "rewards": np.ones(6)}], 2)
    action = model.policy()({name: part[0] for name, part in parts.items()})
    assert action[0] in range(2) and action[1] in range(3)


def test_validation_loss_picks_the_best_checkpoint(logged, fit):
    class Losses(L.Callback):
        def __init__(self):
            self.by_update = {}

        def on_validation_end(self, trainer, model):
            if not trainer.sanity_checking:
                self.by_update[model.updates] = trainer.callback_metrics["loss/validation"].item()

    losses, noise = Losses(), logged(lambda level, seen, generator: generator.uniform(0, 100, 1), episodes=4)
    data = {"updates_per_epoch": 10, "validation_fraction": 0.5}
    trainer = fit(lrl.BC(lrl.MLP([64, 64]), lr=0.01), noise, 55, data, callbacks=[losses])
    assert list(losses.by_update) == [10, 20, 30, 40, 50, 55]
    best = lrl.load_model(trainer.checkpoint_callback.best_model_path)
    assert best.updates == min(losses.by_update, key=losses.by_update.get) < 55


def test_a_checkpoint_does_not_hold_the_arrays(logged, fit):
    log = [{key: value.tolist() for key, value in episode.items()} for episode in logged()]
    path = fit(lrl.BC(lrl.MLP([])), log, 1).checkpoint_callback.best_model_path
    assert "'observations'" not in str(torch.load(path, weights_only=True)["lightning_rl"]["config"])


@pytest.mark.parametrize(
    ("model", "data", "updates", "expected"),
    [
        (lrl.BC, {"eval_env": "CartPole-v1"}, 1, r"the arrays: every episode has observations of shape \(2,\)"),
        (lrl.DecisionTransformer, {"columns": {"rewards": []}}, 1, "it has no rewards"),
        (lrl.BC, {"top_fraction": 10}, 1, "top_fraction must be"),
        (lrl.BC, {"updates_per_epoch": None}, -1, "The run has no end"),
        (lrl.PPO, {}, 1, "learns from a RolloutDataModule"),
        (functools.partial(lrl.DecisionTransformer, num_heads=3), {}, 1, "multiple of num_heads"),
    ],
)
def test_what_cannot_work_is_refused(model, data, updates, expected, logged, fit):
    with pytest.raises(lrl.UsageError, match=expected):
        fit(model(), logged(episodes=3), updates, data)


TWO_DEVICES = """
import sys
import lightning as L, numpy as np, torch
import lightning_rl as lrl

class Compare(L.Callback):
    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        weights = torch.cat([value.flatten().float() for value in model.state_dict().values()])
        ranks = trainer.datamodule.world.gather((batch["observation"], weights))
        assert not torch.equal(ranks[0][0], ranks[1][0]) and torch.equal(ranks[0][1], ranks[1][1])

generator = np.random.default_rng(0)
log = [{"obs": generator.normal(size=(9, 3)), "actions": generator.normal(size=9), "rewards": np.ones(9)}] * 4
for model in (lrl.DecisionTransformer(3, [9, 1], hidden_size=8, num_layers=1), lrl.BC(lrl.MLP([8]))):
    data = lrl.TrajectoryDataModule(log, "Pendulum-v1", 1, 0.25, updates_per_epoch=2, eval_episodes=3,
                                    eval_max_episode_steps=5)
    trainer = L.Trainer(accelerator="cpu", devices=2, max_steps=4, callbacks=[Compare()], logger=False,
                        default_root_dir=sys.argv[1], enable_progress_bar=False)
    trainer.fit(model, data)
    if trainer.is_global_zero:
        print("finished", model.updates, int(trainer.callback_metrics["eval/length"]))
"""


@pytest.mark.slow
def test_two_devices_see_different_batches_and_keep_equal_weights(tmp_path):
    (tmp_path / "script.py").write_text(TWO_DEVICES)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "run"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert run.stdout.count("finished 4 5") == 2, run.stderr[-3000:]
