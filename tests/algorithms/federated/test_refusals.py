import pytest
from torch import nn

import lightning_rl as lrl
from lightning_rl.federated import FedAvg
from tests.algorithms.federated.tiny import SHARED, algorithm, fit, pendulums
from tests.toys import Aim


class Normed(lrl.Network):
    def build(self, input_size):
        return nn.BatchNorm1d(input_size)


def data(*args, **kwargs):
    return lrl.FederatedDataModule(*args, **SHARED | kwargs)


REFUSED = {
    "learns in an env, not BC": lambda: lrl.Federated(lrl.BC()),
    "single-agent .* not MADDPG": lambda: lrl.Federated(lrl.MADDPG()),
    r"Federated\(DDPG\(\)\)": lambda: lrl.Federated(lrl.DDPG),
    "private must be a list": lambda: lrl.Federated(algorithm(), private="critics"),
    "Did you mean 'critics'": lambda: fit(lrl.Federated(algorithm(), private=["critic"])),
    "leaves no parameter to merge": lambda: fit(lrl.Federated(algorithm(), private=["actors", "critics"])),
    "only some of the statistics": lambda: fit(lrl.Federated(lrl.PPO(), private=["mean"])),
    "merge_rule must be an object": lambda: lrl.Federated(algorithm(), merge_rule=FedAvg),
    "leaves no rollout": lambda: fit(lrl.Federated(algorithm(), fine_tune_frames=37)),
    "Give the data total_frames": lambda: fit(
        lrl.Federated(algorithm(), fine_tune_frames=8), pendulums(total_frames=None), max_steps=2
    ),
    "left_out must be a list": lambda: pendulums(left_out=1),
    "numbered from 0 to 1": lambda: pendulums(left_out=[2]),
    "names every client": lambda: pendulums(left_out=[0, 1]),
    "BatchNorm1d keeps running": lambda: fit(lrl.Federated(algorithm(critic=Normed()))),
    "merge_interval must": lambda: lrl.Federated(algorithm(), 0),
    "participation must": lambda: lrl.Federated(algorithm(), participation=1.5),
    "Each of client_weights": lambda: lrl.Federated(algorithm(), client_weights=[1, -1]),
    "client_weights must be a list": lambda: lrl.Federated(algorithm(), client_weights=2),
    "3 entries for 2 clients": lambda: fit(lrl.Federated(algorithm(), client_weights=[1, 1, 1])),
    "no networks yet": lambda: lrl.Federated(algorithm()).policy(),
    "no clients": lambda: data("Pendulum-v1"),
    "client_env_kwargs must be a list": lambda: data("Pendulum-v1", {"g": [8, 12]}),
    "2 envs, but client_env_kwargs has 1": lambda: data([Aim, Aim], [{}]),
    "needs a held_out_env": lambda: data([Aim, Aim], held_out_env_kwargs=[{}]),
    "client_1: Pendulum-v1 cannot be made": lambda: fit(data=data("Pendulum-v1", [{}, {"gravity": 3}])),
    "spaces of client_2 differ": lambda: fit(data=data(["Pendulum-v1", "Pendulum-v1", Aim])),
    "spaces of client_1 differ": lambda: fit(data=data(Aim, [{}, {"high": (7, 0)}])),
    "spaces of held-out variant 0 differ": lambda: fit(data=pendulums(held_out_env=Aim)),
    "learns from a FederatedDataModule": lambda: fit(data=lrl.RolloutDataModule(Aim, **SHARED)),
    r"Pass Federated\(DDPG": lambda: fit(algorithm()),
    "has no end": lambda: fit(data=pendulums(total_frames=None)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_in_one_line(message):
    with pytest.raises(lrl.UsageError, match=message) as refusal:
        REFUSED[message]()
    assert "\n" not in str(refusal.value)


IDLE = {
    "client_weights does nothing with one client": lambda: fit(
        lrl.Federated(algorithm(), 3, client_weights=[1, 2], participation=0.5), max_steps=1
    ),
    "participation does nothing": lambda: fit(lrl.Federated(algorithm(), 3, participation=0.9), max_steps=1),
    "keep_interval does nothing with enable": lambda: fit(
        lrl.Federated(algorithm(), 3, keep_interval=1), max_steps=1, enable_checkpointing=False
    ),
    "client_weights does nothing with merge": lambda: lrl.Federated(algorithm(), None, client_weights=[1, 2]),
    "merge_rule does nothing with merge": lambda: lrl.Federated(algorithm(), None, merge_rule=FedAvg()),
    "fine_tune_frames does nothing with merge": lambda: lrl.Federated(algorithm(), None, fine_tune_frames=8),
    "average_targets does nothing for PPO": lambda: lrl.Federated(lrl.PPO(), average_targets=True),
}


@pytest.mark.parametrize("message", IDLE)
def test_an_option_that_does_nothing_gets_a_warning(message):
    with pytest.warns(UserWarning, match=message):
        IDLE[message]()


@pytest.mark.parametrize(("limit", "updates"), [({"max_steps": 3}, 18), ({"max_epochs": 2}, 24)])
def test_the_trainer_can_end_the_run(limit, updates):
    model = fit(data=pendulums(total_frames=None), **limit)
    assert model.updates == updates
    assert "eval/return" in model.trainer.callback_metrics
