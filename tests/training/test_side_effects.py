"""Python that a graph would not repeat is named and undone, and the run then goes on as an eager one."""

import logging
import queue
import sys
import threading
import warnings
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lightning_rl as lrl
from lightning_rl.compile import inductor
from lightning_rl.compile.fingerprint import fingerprint
from lightning_rl.compile.side_effects import Attributes, Numbers
from lightning_rl.errors import NotCompilableError
from tests import runs, toys
from tests.compiling import as_traced

CALLS = 0
SEEN = []
SETTINGS = {"weight": 1.0}
WEIGHT = 1.0


@dataclass
class Tracker:
    calls: int = 0
    values: dict = field(default_factory=lambda: defaultdict(list))

    def hook(self, *_):
        self.calls += 1


@dataclass(slots=True)
class Slotted:
    calls: int = 0


class Elsewhere:
    calls = 0


TRACKER = Tracker(values=defaultdict(list, seen=[1]))


def count_globally():
    global CALLS
    CALLS += 1


def counting():
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1
        return calls

    return count


class Layer(nn.Linear):
    shared = []  # noqa: RUF012
    calls = 0

    def __init__(self):
        super().__init__(2, 2)
        self.history, self.recent, self.counts, self.kinds = [1], deque([1, 2], maxlen=2), Counter(a=1), {1}
        self.visits, self.tracker, self.slotted, self.last = np.zeros(3), Tracker(), Slotted(), None
        self.nested, self.count, self.rng = {"a": [Tracker()]}, counting(), np.random.default_rng(0)

    def named(self):
        """A search goes by what methods name."""
        return count_globally, SEEN, TRACKER, Elsewhere.calls, SETTINGS, WEIGHT

    def state(self):
        own = [self.history, self.recent, self.counts, self.kinds, self.visits, self.tracker, self.slotted, self.last]
        others = [self.nested, self.count.__closure__[0].cell_contents, self.rng.bit_generator.state, self.weight]
        return repr([own, others, list(vars(self)), self.shared, self.calls, CALLS, SEEN, TRACKER, Elsewhere.calls])


CHANGES = {
    "Layer.history": lambda layer: layer.history.append(2),
    "Layer.recent": lambda layer: layer.recent.append(3),
    "Layer.counts['a']": lambda layer: layer.counts.update("ab"),
    "Layer.kinds": lambda layer: layer.kinds.add(2),
    "Layer.visits": lambda layer: np.add.at(layer.visits, 1, 1),
    "Tracker.calls": lambda layer: layer.nested["a"][0].hook(),
    "Tracker.values['x']": lambda layer: layer.tracker.values["x"].append(1),
    "Tracker.values": lambda layer: TRACKER.values["seen"].append(1),
    "Slotted.calls": lambda layer: setattr(layer.slotted, "calls", 1),
    "Layer.last": lambda layer: setattr(layer, "last", layer.weight * 2),
    "Layer.new": lambda layer: setattr(layer, "new", 1),
    "Layer.calls": lambda layer: setattr(Layer, "calls", 1),
    "Layer.shared": lambda layer: layer.shared.append(1),
    "Layer.rng": lambda layer: layer.rng.random(),
    "Layer._parameters.data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "Elsewhere.calls": lambda layer: setattr(Elsewhere, "calls", 1),
    "the variable calls": lambda layer: layer.count(),
    "the global CALLS": lambda layer: count_globally(),
    "the global SEEN": lambda layer: SEEN.append(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_and_undone(name):
    layer = Layer()
    before = layer.state()
    with pytest.raises(KeyError), Attributes([layer]) as attributes:
        assert attributes.first_changed() is None
        CHANGES[name](layer)
        assert attributes.first_changed() == name and layer.state() != before
        raise KeyError
    assert layer.state() == before


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_what_a_hook_collects_is_found(register):
    closed, given, tracker = [], [], Tracker()
    hooks = {
        "the variable closed": lambda *_: closed.append(1),
        "Tracker.calls": tracker.hook,
        "_hooks": partial(lambda kept, *_: kept.append(1), given),
    }
    for name, hook in hooks.items():
        network = nn.Sequential(nn.Linear(2, 2))
        getattr(network[0], register)(hook)
        with Attributes([network]) as attributes:
            network(torch.ones(2, requires_grad=True)).sum().backward()
            assert attributes.first_changed().endswith(name)


def test_the_trainer_an_env_and_what_threads_share_are_not_entered():
    layer = Layer()
    layer.others = [toys.trainer(), toys.Aim(), queue.Queue()]
    with Attributes([layer]) as attributes:
        for other in layer.others:
            other.anything = 1
        layer.eval()
        layer.tracker.calls = int("0")
        assert attributes.first_changed() is None


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("say", [print, logging.getLogger("own").warning])
def test_output_is_noticed_and_shown_only_if_the_work_stands(say, fails, capsys, caplog):
    with pytest.raises(KeyError if fails else ValueError):
        with Attributes([]), Attributes([]) as attributes:
            other = threading.Thread(target=say, args=["other"])
            other.start()
            other.join()
            logging.getLogger("own").debug("not enabled")
            assert attributes.first_changed() is None
            say("own")
            assert attributes.first_changed() == "what is printed or logged"
            if fails:
                raise KeyError
        raise ValueError
    assert capsys.readouterr().out.split() + caplog.messages == (["other"] if fails else ["other", "own"])


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, np.asarray, float, str, "{:.1f}".format])
def test_a_tensors_values_do_not_reach_python(read):
    with pytest.raises(NotCompilableError, match="reads a tensor's values"):
        fingerprint(lambda: [read(torch.ones(()))][:0], [])


def test_a_constant_from_numpy_is_no_such_reading():
    assert fingerprint(lambda: [torch.from_numpy(np.ones(2)) + torch.tensor([1, 2])], []).state == []


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, patch: patch.setattr(sys.modules[__name__], "WEIGHT", WEIGHT + 1),
        lambda layer, patch: patch.setitem(SETTINGS, "weight", SETTINGS["weight"] + 1),
        lambda layer, patch: layer.tracker.hook(),
        lambda layer, patch: layer.count(),
        lambda layer, patch: layer.history.append(1),
        lambda layer, patch: np.add.at(layer.visits, 1, 1),
    ],
)
def test_a_number_is_watched_until_the_work_has_survived_a_change_of_it(change, monkeypatch):
    layer, numbers = Layer(), Numbers()
    numbers.watch(Attributes([layer]))
    assert not numbers.changed()
    change(layer, monkeypatch)
    assert numbers.changed()
    numbers.watch(Attributes([layer]))
    change(layer, monkeypatch)
    assert not numbers.changed()
    layer.slotted.calls = 1
    assert numbers.changed()


class Keeping(lrl.PPO):
    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.kept = []
        self.prepare_to_keep(self)

    def loss(self, batch):
        loss = super().loss(batch)
        self.keep(self, loss)
        return loss


def hook_the_critic(model):
    model.critics[0].tower.head.register_forward_hook(lambda _, __, output: model.kept.append(output.detach()))


def nothing(*_):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "keep", "reason"),
    [
        (nothing, lambda model, loss: model.kept.append(loss.detach()), "Keeping.kept"),
        (nothing, lambda model, loss: model.kept.append(loss.item()), "item()"),
        (nothing, lambda model, loss: setattr(model, "kept", [loss.detach()]), "Keeping.kept"),
        (nothing, lambda model, loss: print("a loss"), "printed"),
        (hook_the_critic, nothing, "Keeping.kept"),
    ],
)
def test_a_run_whose_loss_keeps_something_keeps_what_an_eager_one_does(prepare, keep, reason, monkeypatch, capsys):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    monkeypatch.setattr(Keeping, "prepare_to_keep", staticmethod(prepare), raising=False)
    monkeypatch.setattr(Keeping, "keep", staticmethod(keep), raising=False)
    results = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for compile in (False, True):
            model = Keeping(lrl.MLP([8]), lrl.MLP([8]), rollout_steps=4, batch_size=4, update_epochs=2, compile=compile)
            runs.fit(model, max_steps=6)
            results.append((model.kept, model.state_dict(), capsys.readouterr().out.count("a loss")))
    assert_close(*results)
    assert any(reason in str(each.message) for each in caught)


class Weighted(lrl.TD3):
    def loss(self, batch):
        return super().loss(batch) * SETTINGS["weight"]


class Turning(toys.Aim):
    """Turns the loss round in the middle of an epoch."""

    taken = 0

    def step(self, action):
        self.taken += 1
        if self.taken == 18:
            SETTINGS["weight"] = -1.0
        return super().step(action)


class Warming(lrl.TD3):
    """Its first call sets a buffer."""

    def build_networks(self, spaces):
        super().build_networks(spaces)
        self.ready = False
        self.register_buffer("factor", torch.ones(()))

    def loss(self, batch):
        if not self.ready:
            self.ready = True
            self.factor.neg_()
        return super().loss(batch) * self.factor


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [Weighted, Warming])
def test_a_change_by_an_env_or_by_the_first_call_alone_is_not_lost(algorithm, monkeypatch):
    monkeypatch.setattr(inductor, "for_cpu", as_traced)
    weights = []
    with pytest.warns(UserWarning, match="compile=True is ignored"):
        for compile in (False, True):
            monkeypatch.setitem(SETTINGS, "weight", 1.0)
            model = runs.replaying(algorithm, lr=0.01, compile=compile)
            runs.fit(model, runs.data(Turning, frames_per_epoch=72), limit_val_batches=0)
            weights.append(model.state_dict())
    assert_close(*weights, atol=2e-5, rtol=1e-4)
