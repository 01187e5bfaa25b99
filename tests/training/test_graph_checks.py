"""Whatever a hook changes, a compiled run gives what an eager one does."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile import graph as work
from lightning_rl.compile import inductor
from tests import runs, toys
from tests.compiling import as_traced

pytestmark = pytest.mark.slow

GLOBAL = {"weight": 1.0}


class Pulled:
    """Adds a term to the loss that reads a tensor, a list, a dict and a global."""

    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.anchor, self.weights, self.options = torch.zeros(()), [1.0], {"weight": 1.0}

    def loss(self, batch):
        pull = (self.actors[0].tower.head.bias - self.anchor).square().sum()
        return super().loss(batch) + self.weights[0] * self.options["weight"] * GLOBAL["weight"] * pull


class PulledPPO(Pulled, lrl.PPO):
    pass


class PulledTD3(Pulled, lrl.TD3):
    pass


NET = lrl.MLP([8])
PPO = partial(PulledPPO, NET, NET, rollout_steps=4, batch_size=4, update_epochs=2, lr=0.01, max_grad_norm=1.0)
TD3 = partial(runs.replaying, PulledTD3, lr=0.01)


def halve(trainer, model):
    for weights in model.parameters():
        weights.data = weights.data * 0.5


def through_a_vector(trainer, model):
    vector_to_parameters(parameters_to_vector(model.parameters()) * 0.5, model.parameters())


def reload_optimizer(trainer, model):
    state = copy.deepcopy(trainer.optimizers[0].state_dict())
    for own in state["state"].values():
        own["exp_avg"] *= -1
    trainer.optimizers[0].load_state_dict(state)


def move_statistics(trainer, model):
    for layer in model.modules():
        if isinstance(getattr(layer, "mean", None), torch.Tensor):
            layer.mean = layer.mean + 1


def tie(trainer, model):
    model.critics[0].tower.body[0].bias.data = model.actors[0].tower.body[0].bias.data


def replace_optimizer(trainer, model):
    trainer.strategy.optimizers = [torch.optim.AdamW(model.parameters(), lr=0.05)]


# The graph goes on with the new tensors.
MOVES = {
    "data": halve,
    "vector": through_a_vector,
    "clear": lambda trainer, model: trainer.optimizers[0].state.clear(),
    "load": reload_optimizer,
    "tensor": lambda trainer, model: setattr(model, "anchor", model.anchor + 1),
    "buffer": move_statistics,
    "optimizer": replace_optimizer,
}
# The run goes on eagerly.
EDITS = {
    "max_grad_norm": lambda trainer, model: setattr(model, "max_grad_norm", 1e-7),
    "list": lambda trainer, model: model.weights.insert(0, 50.0),
    "dict": lambda trainer, model: model.options.update(weight=50.0),
    "global": lambda trainer, model: GLOBAL.update(weight=50.0),
    "tie": tie,
    "layer": lambda trainer, model: model.actors[0].tower.body.append(torch.nn.Tanh()),
}


@pytest.fixture(autouse=True)
def _traced_only(monkeypatch, request):
    if "really" not in request.node.name:
        monkeypatch.setattr(inductor, "for_cpu", as_traced)


def compare(make, callbacks=list, **arguments):
    """Assert that the weights are the eager ones and that the callbacks matter. Return why the graph was given up."""
    models = [make(), make(), make(compile=True)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number, model in enumerate(models):
            GLOBAL["weight"] = 1.0
            runs.fit(model, callbacks=callbacks() if number else [], **arguments)
    untouched, eager, compiled = (parameters_to_vector(model.parameters()) for model in models)
    assert_close(compiled, eager, atol=2e-5, rtol=1e-4)
    assert callbacks is list or (eager - untouched).abs().max() > 1e-3
    return [str(each.message) for each in caught if "compile=True is ignored" in str(each.message)]


def after_first_epoch(change):
    return lambda: [LambdaCallback(on_train_epoch_end=lambda *both: both[0].current_epoch or change(*both))]


@pytest.mark.parametrize("name", MOVES)
def test_the_graph_follows_tensors_that_a_callback_replaces(name):
    assert compare(PPO, after_first_epoch(MOVES[name])) == []


@pytest.mark.parametrize("arguments", [{}, {"accumulate_grad_batches": 2}])
def test_each_of_several_graphs_follows_them(arguments):
    assert compare(TD3, after_first_epoch(halve), **arguments) == []


def test_a_really_compiled_graph_follows_weights_that_become_parts_of_one_vector():
    assert compare(PPO, after_first_epoch(through_a_vector)) == []


@pytest.mark.parametrize("name", EDITS)
def test_work_that_a_callback_changes_goes_on_eagerly(name):
    (reason,) = compare(PPO, after_first_epoch(EDITS[name]))
    assert "its work has changed" in reason


def test_hooks_within_an_epoch_are_followed_by_a_check(tmp_path):
    assert compare(PPO, lambda: [LambdaCallback(on_validation_end=halve)], val_check_interval=5) == []

    def saving():
        on_save = LambdaCallback(on_save_checkpoint=lambda trainer, model, _: halve(trainer, model))
        return [ModelCheckpoint(tmp_path, every_n_train_steps=7), on_save]

    assert compare(PPO, saving, root=tmp_path / "run") == []


def at_step_six(change):
    return LambdaCallback(
        on_train_batch_end=lambda trainer, model, *_: trainer.global_step != 6 or change(trainer, model)
    )


@pytest.mark.parametrize("change", [halve, EDITS["global"]])
def test_a_hook_at_each_batch_is_named_and_makes_the_run_eager(change):
    (reason,) = compare(PPO, lambda: [at_step_six(change)])
    assert "LambdaCallback.on_train_batch_end" in reason and "compile_safe = True" in reason


class Shrink(LambdaCallback):
    compile_safe = True


def shrink(trainer, model, *_):
    for weights in model.parameters():
        weights.data.mul_(0.99)


def reverse_gradients(trainer, model, *_):
    for weights in model.actors.parameters():
        weights.grad.neg_()


@pytest.mark.parametrize("hook", [{"on_train_batch_end": shrink}, {"on_after_backward": reverse_gradients}])
def test_a_hook_that_is_declared_safe_keeps_the_graph_and_sees_every_batch_and_gradient(hook):
    assert compare(PPO, lambda: [Shrink(**hook)]) == []


def test_a_hook_on_a_weight_is_given_its_gradient_once():
    def hooking():
        def register(trainer, model):
            model.actors[0].tower.head.bias.register_hook(torch.neg)

        return [LambdaCallback(on_fit_start=register)]

    assert len(compare(PPO, hooking, accumulate_grad_batches=2)) == 1


class Restarting(PulledPPO):
    def before_rollout(self):
        if self.frames == 32:
            halve(None, self)

    def prepare(self, rollout):
        self.anchor = rollout["next", "reward"].mean()
        return super().prepare(rollout)


def test_an_algorithms_own_hooks_around_a_rollout_are_followed_by_a_check():
    assert compare(partial(Restarting, *PPO.args, **PPO.keywords)) == []


class Sometimes(PulledPPO):
    def loss(self, batch):
        return super().loss(batch) * (-1 if self.reversed(self, batch) else 1)


@pytest.mark.parametrize(
    ("condition", "reason"),
    [
        (lambda model, batch: model.updates == 7, "loss reads self.updates"),
        (lambda model, batch: 30 < model.frames < 40, "loss reads self.frames"),
        (lambda model, batch: model.global_step % 9 == 8, "loss reads global_step"),
        (lambda model, batch: "train/return" in model.trainer.callback_metrics, "loss reads the Trainer's metrics"),
        (lambda model, batch: model.current_epoch == 1, "its work has changed"),
        (lambda model, batch: np.random.rand() < 0.1, "draws from numpy"),
        (lambda model, batch: model.log("loss/own", 1.0), "use self.record"),
    ],
)
def test_a_loss_that_changes_with_no_hook_runs_eagerly(condition, reason, monkeypatch):
    monkeypatch.setattr(Sometimes, "reversed", staticmethod(condition), raising=False)
    (given,) = compare(partial(Sometimes, *PPO.args, **PPO.keywords))
    assert reason in given


class Counting(PulledPPO):
    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.calls, self.generator, self.share = 0, np.random.default_rng(0), torch.ones(())

    def loss(self, batch):
        return super().loss(batch) * self.factor(self)


def count(model):
    model.calls += 1
    return -1 if model.calls > 10 else 1


def shrink_share(model):
    model.share = model.share * 0.8
    return 1 - 2 * model.share


@pytest.mark.parametrize("factor", [count, shrink_share, lambda model: -1 if model.generator.random() < 0.1 else 1])
def test_a_loss_with_state_of_its_own_runs_eagerly_from_where_it_stood(factor, monkeypatch):
    monkeypatch.setattr(Counting, "factor", staticmethod(factor), raising=False)
    assert len(compare(partial(Counting, *PPO.args, **PPO.keywords))) == 1


def test_hooks_that_come_in_mid_run_are_called():
    def add_callback(trainer, model):
        trainer.callbacks.append(LambdaCallback(on_train_batch_end=lambda *both: halve(*both[:2])))

    def hook_optimizer(trainer, model):
        trainer.optimizers[0].register_step_post_hook(lambda *_: model.updates % 5 or shrink(trainer, model))

    for change in (add_callback, hook_optimizer):
        assert len(compare(PPO, after_first_epoch(change))) == 1


class Plain(lrl.TD3):
    pass


class Declared(lrl.TD3):
    compile_safe = True

    def after_update(self):
        super().after_update()


class Undeclared(Declared):
    def after_update(self):
        super().after_update()


@pytest.mark.parametrize(("cls", "reasons"), [(Plain, 0), (Declared, 0), (Undeclared, 1)])
def test_a_class_answers_only_for_its_own_hooks(cls, reasons):
    assert len(compare(partial(runs.replaying, cls))) == reasons


class Leaking(PulledPPO):
    def loss(self, batch):
        return super().loss(batch) * float(batch["advantage"].numpy().mean())


class Averaging(PulledPPO):
    def loss(self, batch):
        self.anchor.add_(0.1)
        return super().loss(batch)


def test_a_value_that_passes_through_numpy_is_not_kept_and_a_check_moves_no_tensor():
    assert len(compare(partial(Leaking, *PPO.args, **PPO.keywords))) == 1
    assert compare(partial(Averaging, *PPO.args, **PPO.keywords)) == []


def test_graphs_are_checked_once_an_epoch_beside_lightnings_own_callbacks(monkeypatch):
    checks, check = [], work.CheckedGraph.check
    monkeypatch.setattr(work.CheckedGraph, "check", lambda *given: checks.append(given[0]) or check(*given))
    runs.fit(PPO(compile=True), callbacks=[LearningRateMonitor()], logger=runs.ListLogger(), enable_progress_bar=True)
    assert [checks.count(graph) for graph in set(checks)] == [3, 3]  # One acts, and one updates.


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_a_federations_clients_follow_a_callback(hook):
    def change(trainer, model, *_):
        for client in model.client_models.values():
            halve(trainer, client)

    models = [lrl.Federated(TD3(compile=compile), merge_interval=4) for compile in (False, True)]
    for model in models:
        data = lrl.FederatedDataModule(toys.Aim, [{}, {}], total_frames=48, frames_per_epoch=24, seed=0, num_envs=2)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "compile=True is ignored")
            runs.fit(model, data, callbacks=[LambdaCallback(**{hook: change})])
    assert_close(*(model.state_dict() for model in models), atol=2e-5, rtol=1e-4)


def test_a_users_own_loop_acts_with_the_weights_that_it_assigns():
    actions = []
    for compile in (False, True):
        data = runs.data()
        torch.manual_seed(0)
        model = PPO(compile=compile).build(data.spaces)
        actions.append([halve(None, model) or batch["action"] for batch in data.batches(model)])
    assert_close(*actions)
