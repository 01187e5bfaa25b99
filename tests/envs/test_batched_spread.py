"""The benchmarks' batched simple_spread stands in for MPE's, so it must follow the same rules."""

import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4

from benchmarks.scores.batched_spread import BatchedSpread


def places(envs, kind):
    return torch.tensor(np.array([[x.state.p_pos for x in getattr(env.unwrapped.world, kind)] for env in envs])).float()


@pytest.mark.parametrize("continuous", [False, True])
def test_it_steps_as_mpe_does(continuous):
    torch.manual_seed(0)
    theirs = [simple_spread_v4.parallel_env(continuous_actions=continuous) for _ in range(30)]
    for seed, env in enumerate(theirs):
        env.reset(seed=seed)
    ours = BatchedSpread(len(theirs), continuous)
    data, collisions = ours.reset(), 0
    ours.positions, ours.landmarks = places(theirs, "agents"), places(theirs, "landmarks")
    while theirs[0].agents:
        after = ours.step(data.update(ours.full_action_spec.rand()))["next"]
        for env, action, own in zip(theirs, data["agent", "action"].numpy(), after, strict=True):
            seen, rewards, terminated, truncated, _ = env.step(dict(zip(env.agents, action, strict=True)))
            np.testing.assert_allclose(own["agent", "observation"], np.stack(list(seen.values())), atol=1e-3)
            np.testing.assert_allclose(own["state"], env.state(), atol=1e-3)
            np.testing.assert_allclose(own["agent", "reward"][:, 0], list(rewards.values()), atol=1e-3)
            assert (own["terminated"], own["truncated"]) == (any(terminated.values()), all(truncated.values()))
            collisions += len(set(rewards.values())) > 1
    assert collisions > 3


def test_it_starts_at_rest_anywhere_in_the_square():
    torch.manual_seed(0)
    env = BatchedSpread(2000)
    env.rollout(3)
    env.reset()
    starts = torch.cat([env.positions, env.landmarks], 1).flatten(1)
    assert not env.velocities.any()
    assert starts.abs().max() <= 1
    torch.testing.assert_close(starts.T.cov(), torch.eye(12) / 3, atol=0.03, rtol=0)
