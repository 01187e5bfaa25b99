"""Small models to compile, and comparing a compiled run with an eager one."""

import warnings
from functools import partial

from torch.testing import assert_close

import lightning_rl as lrl
from tests.toys import Aim, Lamp, Shifts, trainer

NET, GRU = lrl.MLP([8]), lrl.GRU(4)
MEMORY = {"sequence_length": 3, "burn_in": 1, "batch_size": 4}
AIM = partial(Aim, length=5)
MODELS = {
    "ppo": (
        partial(lrl.PPO, NET, NET, rollout_steps=8, batch_size=8, update_epochs=2, weight_decay=0.1, warmup=0.3),
        AIM,
    ),
    "ppo-beta-lstm": (
        partial(
            lrl.PPO, lrl.LSTM(4, 2), GRU, "beta", rollout_steps=8, batch_size=8, sequence_length=2, update_epochs=2
        ),
        AIM,
    ),
    "mappo": (partial(lrl.MAPPO, NET, NET, rollout_steps=8, batch_size=8, update_epochs=2), Shifts),
    "reinforce": (partial(lrl.REINFORCE, NET, NET, baseline=True), AIM),
    "td3": (partial(lrl.TD3, NET, NET, prioritized=True, batch_size=8), AIM),
    "sac": (partial(lrl.SAC, NET, NET, batch_size=8), AIM),
    "dqn": (partial(lrl.DQN, NET, batch_size=8, dueling=True), Lamp),
    "maddpg": (partial(lrl.MADDPG, NET, NET, batch_size=8), Shifts),
    "vdn": (partial(lrl.VDN, GRU, **MEMORY), Shifts),
    "qmix": (partial(lrl.QMIX, NET, batch_size=8), Shifts),
}


def as_traced(graph, examples, file):
    return lambda inputs: graph(*inputs)


def fit(model, env, ckpt_path=None, seed=0, **kwargs):
    fitter = trainer(**kwargs)
    data = lrl.RolloutDataModule(env, num_envs=2, total_frames=48, seed=seed, eval_episodes=1, frames_per_epoch=16)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "compile=True is ignored")
        fitter.fit(model, data, ckpt_path=ckpt_path)
    return fitter


def assert_same_as_eager(make, env, **kwargs):
    eager, fast = fit(make(), env, **kwargs), fit(make(compile=True), env, **kwargs)
    assert_close(fast.model.state_dict(), eager.model.state_dict(), atol=2e-5, rtol=1e-4)
    assert fast.global_step == eager.global_step == fast.model.updates > 1
    figures = [
        {name: value for name, value in x.callback_metrics.items() if "time/" not in name} for x in (fast, eager)
    ]
    assert_close(*figures, atol=1e-3, rtol=1e-2)
    return eager.model, fast.model
