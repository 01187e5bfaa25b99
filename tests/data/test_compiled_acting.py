"""Which actors act through a graph."""

import pytest

import lightning_rl as lrl
from lightning_rl.compile.acting import is_compile_safe
from lightning_rl.policy.exploration import DeterministicActor
from lightning_rl.spaces import Group, Space


class Renamed(DeterministicActor):
    pass


class Louder(DeterministicActor):
    def __init__(self, group, network):
        super().__init__(group, network, noise_std=0.5)

    def describe_noise(self):
        return str(self.noise_std)


class Overriding(DeterministicActor):
    def prefer(self, outputs, step, explore):
        return super().prefer(outputs, step, explore)


class Declaring(Overriding):
    compile_safe = True


class OverridingAgain(Declaring):
    def choose(self, outputs, step, explore):
        return super().choose(outputs, step, explore)


class Mixin:
    def prefer(self, outputs, step, explore):
        return super().prefer(outputs, step, explore)


class Mixed(Mixin, DeterministicActor):
    pass


class Refusing(DeterministicActor):
    compile_safe = False


def made(cls):
    return cls(Group((Space.box((3,)),), Space.box((1,), -1, 1)), lrl.MLP([4]))


@pytest.mark.parametrize("cls", [DeterministicActor, Renamed, Louder, Declaring])
def test_an_actor_that_overrides_nothing_or_declares_itself_safe_is_compiled(cls):
    assert is_compile_safe(made(cls))


@pytest.mark.parametrize("cls", [Overriding, OverridingAgain, Mixed, Refusing])
def test_any_other_acts_eagerly(cls):
    assert not is_compile_safe(made(cls))


def test_a_method_that_was_replaced_on_the_instance_counts_as_overridden():
    actor = made(DeterministicActor)
    actor.prefer = actor.prefer
    assert not is_compile_safe(actor)
