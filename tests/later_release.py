"""A stand-in for a release that has other defaults."""

import inspect

import lightning_rl as lrl
from lightning_rl.checkpoints.stored_settings import RestorableModule

DEFAULTS = {"gamma": 0.5, "tau": 0.3, "n_steps": 2, "schedule": "step", "observation_scaling": "none"}
NETWORK = lrl.MLP([5], "gelu", layer_norm=True)


def library_classes(base=lrl.Algorithm.__base__):
    _ = lrl.PPO, lrl.Federated  # Asking for them defines all classes.
    if base.__module__.startswith("lightning_rl."):
        yield base
        for subclass in base.__subclasses__():
            yield from library_classes(subclass)


def change_defaults(monkeypatch, **more):
    """Change the default networks, and `DEFAULTS` and `more` in every algorithm that has them."""
    for cls in library_classes():
        if "__init__" in vars(cls):
            constructor = inspect.unwrap(cls.__init__)
            optional = [x for x in inspect.signature(constructor).parameters.values() if x.default is not x.empty]
            changed = DEFAULTS | more
            if cls.__name__ in ("BC", "DecisionTransformer"):  # No stored run of theirs lacks an argument of their own.
                changed = more
            defaults = [changed.get(x.name, x.default) for x in optional if x.kind is not x.KEYWORD_ONLY]
            monkeypatch.setattr(constructor, "__defaults__", tuple(defaults))
    choose = RestorableModule.choose_network
    monkeypatch.setattr(RestorableModule, "choose_network", lambda self, name, x, _: choose(self, name, x, NETWORK))
