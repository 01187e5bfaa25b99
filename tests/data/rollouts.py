"""Collecting a rollout with no algorithm."""

from lightning_rl.data.collector import TightCollector
from lightning_rl.data.learner import RolloutSize
from lightning_rl.envs.making import EnvMaker
from lightning_rl.policy.actors import Actors, RandomActor


def collector(env, num_envs=2, steps=12, episodes=0, actor=RandomActor, **recipe):
    envs = EnvMaker(env, **recipe).open(num_envs, seed=0)
    return TightCollector(envs, Actors(map(actor, envs.spaces.groups)), RolloutSize(steps, episodes))


def rollout(env, **kwargs):
    source = collector(env, **kwargs)
    try:
        return source.collect()
    finally:
        source.shutdown()
