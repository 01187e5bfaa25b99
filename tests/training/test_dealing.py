"""A saved replay serves another number of envs or ranks, and what cannot be used is not removed."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.distributed import World
from lightning_rl.replay.dealing import deal
from lightning_rl.replay.experience import Experience
from tests import toys
from tests.algorithms.federated import tiny
from tests.runs import LAST, Watch, data, fit, replaying
from tests.training.helpers import TEAMS, duel, mappo

pytestmark = pytest.mark.filterwarnings("error:The replay", "ignore:The run had")
MEMORY = {"actor": lrl.GRU(4), "sequence_length": 3, "burn_in": 2}


def items(replay):
    """Everything that the replay can give, each item as the bytes of all its entries."""
    batch = replay.items_at(np.flatnonzero(replay._starts))
    if ("window", "is_init") in batch:  # No action comes before an episode's first step, and none is read there.
        batch["window", "previous_action"].masked_fill_(batch["window", "is_init"], 0)
    columns = [x for _, x in sorted(batch.items())]
    return Counter(b"".join(x.numpy().tobytes() for x in item) for item in zip(*columns, strict=True))


def dealt(model, states, num_envs, ranks):
    own = model.experience
    run = replace(model.run, num_envs=num_envs)
    replays = [
        Experience(model.replay_settings(), own.pace, run, own.rollout_steps, own.device).replay for _ in range(ranks)
    ]
    for rank, replay in enumerate(replays):
        state, dropped = deal(states, replay, World(rank, ranks))
        replay.load_state_dict(state)
    return replays, dropped


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"n_steps": 3}, {}),
        (MEMORY, {}),
        ({}, {"frame_stack": 3, "env_kwargs": {"length": 999}, "eval_episodes": 0}),
    ],
    ids=["n_steps", "memory", "one long episode"],
)
@pytest.mark.parametrize("size", [60, 400], ids=["wrapped", "roomy"])
def test_every_sample_is_as_it_was(arguments, options, size):
    model = replaying(replay_size=size, updates_per_frame=0.01, **arguments)
    fit(model, data(total_frames=120, frames_per_epoch=120, **options))
    model.replay_size = 400 if "n_steps" in arguments or size == 400 else 240
    for num_envs, ranks in [(1, 1), (3, 1), (8, 1), (1, 3), (2, 2)]:
        replays, dropped = dealt(model, [model.experience.replay.state_dict()], num_envs, ranks)
        assert not dropped and sum(map(items, replays), Counter()) == items(model.experience.replay)
        (joined,), dropped = dealt(model, [replay.state_dict() for replay in replays], 2, 1)
        assert not dropped and items(joined) == items(model.experience.replay)


def test_priorities_and_episode_ends_go_with_their_steps():
    model = replaying(prioritized=True)
    fit(model)
    (replay,), _ = dealt(model, [model.experience.replay.state_dict()], 3, 1)

    def by_step(replay):
        starts = np.flatnonzero(replay._starts)
        batch = replay.items_at(starts)
        steps = zip(batch["weight",].tolist(), replay.steps_left(starts).tolist(), strict=True)
        return dict(zip(batch["observation",][:, 0].tolist(), steps, strict=True))

    assert by_step(replay) == by_step(model.experience.replay) and len({x for x, _ in by_step(replay).values()}) > 10


@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_resume_with_other_envs_trains_at_once_and_keeps_every_step(num_envs):
    first, resumed = replaying(), replaying()
    fit(first, root="run")
    watch = Watch(lambda trainer, model, batch: model.frames)
    fit(resumed, data(num_envs=num_envs, total_frames=96), LAST, root="run", callbacks=[watch])
    assert watch.seen[0] == 72 + 4 * num_envs
    assert (
        items(resumed.experience.replay) > items(first.experience.replay)
        and items(resumed.experience.replay).total() == 96
    )
    assert len(list(LAST.parent.iterdir())) == 3


def test_a_second_fit_with_other_envs_keeps_the_agents_steps():
    model = replaying(lrl.MADDPG)
    fitter = fit(model, data(toys.Shifts, env_kwargs={}))
    before = items(model.experience.replay)
    fitter.fit(model, data(toys.Shifts, env_kwargs={}, num_envs=3, total_frames=84))
    assert items(model.experience.replay) > before


def test_a_federations_clients_keep_theirs():
    first = tiny.fit(default_root_dir="run")
    resumed = tiny.fit(data=tiny.pendulums(num_envs=2, total_frames=56), ckpt_path=LAST, default_root_dir="run")
    for before, after in zip(*map(tiny.client_models, (first, resumed)), strict=True):
        assert items(after.experience.replay) > items(before.experience.replay)


@pytest.mark.slow
def test_a_clients_save_is_kept_if_its_steps_find_no_room():
    for num_envs, frames, ckpt_path in ((1, 80, None), (2, 96, LAST)):
        model, module = (
            lrl.Federated(tiny.algorithm(replay_size=41), 3),
            tiny.pendulums(total_frames=frames, num_envs=num_envs),
        )
        tiny.fit(model, module, ckpt_path, default_root_dir="run", logger=False)
    assert len(list(LAST.parent.glob("kept-*"))) == 3


def test_steps_that_find_no_room_are_the_oldest_and_their_save_is_kept():
    whole, again = replaying(replay_size=50), replaying(replay_size=50)
    fit(whole, data(total_frames=96))
    first = replaying(replay_size=50)
    fit(first, root="run")
    (replay,), dropped = dealt(first, [first.experience.replay.state_dict()], 4, 1)
    assert (
        items(replay) < items(first.experience.replay)
        and dropped == (items(first.experience.replay) - items(replay)).total()
    )
    fit(replaying(replay_size=50), data(num_envs=4, total_frames=96), LAST, root="run")
    (kept,) = LAST.parent.glob("kept-*.ckpt")
    fit(again, data(total_frames=96), kept)
    assert toys.same_weights(again, whole)


def test_a_replay_that_could_not_be_read_is_not_removed():
    fit(replaying(), root="run", max_epochs=1)
    (file,) = LAST.parent.glob("*.pt")
    damaged = file.read_bytes()[:-9]
    file.write_bytes(damaged)
    with pytest.warns(UserWarning, match="refilled"):
        fit(replaying(), ckpt_path=LAST, root="run")
    (kept,) = LAST.parent.glob("kept-*.pt")
    assert kept.read_bytes() == damaged and torch.load(next(LAST.parent.glob("kept-*.ckpt")))["global_step"] == 4


def test_the_pool_of_opponents_outlasts_another_number_of_envs():
    def run(ckpt_path, **options):
        module = duel(teams=TEAMS, opponent_pool=3, opponent_interval=24, **options)
        fit(mappo(), module, ckpt_path, root="run")
        return module.stream.pool.versions

    (first,) = run(None, total_frames=24)
    assert toys.same_weights(run(LAST, total_frames=36, num_envs=3)[0], first)
