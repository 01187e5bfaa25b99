import warnings
from functools import partial

import numpy as np
import pytest
from mpe2 import simple_adversary_v3
from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe

import lightning_rl as lrl
from lightning_rl.data.playing import play, summarize
from lightning_rl.envs.roles import AgentRoles
from lightning_rl.policy.actors import Actors, RandomActor
from tests import runs, toys
from tests.data.rollouts import collector, rollout
from tests.envs.games import Duel, Ledger, Nim, Secrets
from tests.envs.helpers import opened
from tests.processes import on_ranks, result_in_child
from tests.second_device import emulator

AGAINST_RANDOM = {"eval_fixed_agents": {"*": "random"}}


def steps_of(data, env, slot):
    """Return one agent's steps as (observation, reward, next observation, terminated)."""
    now, outcome = data["agents"][env], data["next", "agents"][env]
    columns = (now["observation"], outcome["reward"], outcome["observation"], outcome["terminated"])
    return [tuple(x[time, slot].item() for x in columns) for time in range(len(now)) if now["mask"][time, slot]]


@pytest.mark.parametrize(
    ("order", "first", "second"),
    [
        ("ababa", [(0, 11, 2, 0), (2, 1100, 4, 0), (4, 10000, 5, 1)], [(1, -220, 3, 0), (3, -22000, 5, 1)]),
        ("abbab", [(0, 111, 3, 0), (3, 11000, 5, 1)], [(1, -20, 2, 0), (2, -2200, 4, 0), (4, -20000, 5, 1)]),
    ],
)
def test_all_that_an_agent_is_paid_until_its_next_move_is_the_reward_of_its_last(order, first, second):
    source = collector(partial(Ledger, order), steps=5)
    data = source.collect()
    assert [[steps_of(data, env, slot) for slot in (0, 1)] for env in (0, 1)] == [[first, second]] * 2
    assert [episode.returns.tolist() for episode in source.take_episodes()] == [[11111, -22222]] * 4


@pytest.mark.parametrize("make", [tictactoe, simple_adversary_v3.env])
def test_the_rewards_are_those_that_pettingzoo_shows_each_agent_at_its_next_turn(make):
    shown = {}

    def watched():
        env = make()
        step, own = env.step, shown.setdefault(len(shown), {})

        def noting_step(action):
            own.setdefault(env.agent_selection, []).append(env.last()[1])
            step(action)

        env.step = noting_step
        return env

    data = rollout(watched, steps=25)
    spaces = lrl.RolloutDataModule(make).spaces
    for env, agent in enumerate(make().possible_agents[:2]):
        group = next(group for group in spaces.groups if agent in group.agents)
        steps = int(data["next", "done"][env].nonzero()[0, 0]) + 1
        rewards = data["next", group.name, "reward"][env, :steps, group.agents.index(agent), 0]
        assert rewards.tolist() == pytest.approx(shown[env][agent][1 : steps + 1]) and rewards.any()


def test_a_game_that_ends_before_the_learner_moves_counts_and_teaches_nothing():
    source = collector(partial(Ledger, "a"), steps=2, roles=AgentRoles(fixed_agents={"a": "random"}))
    assert not source.collect()["b", "mask"].any()
    metrics = summarize(source.take_episodes(), source.envs.spaces)
    assert (metrics["return"], metrics["return/a"], metrics["loss_rate"]) == (-2, 1, 1)


def test_a_step_limit_counts_the_learners_moves_and_truncates():
    outcome = rollout(Ledger, num_envs=1, steps=1, max_episode_steps=1)["next", "agents"][0, 0]
    assert (outcome["truncated"][0], outcome["terminated"][0], outcome["observation"][0]) == (1, 0, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [partial(lrl.MAPPO, lr=3e-3, rollout_steps=32, update_epochs=4), partial(lrl.VDN, n_steps=1, prefill_frames=200)],
    ids=["MAPPO", "VDN"],
)
def test_self_play_solves_nim(model):
    toys.score(model := model(), Nim, 3000, opponent_pool=3, **AGAINST_RANDOM)
    policy = model.policy()
    for agent in "ab":
        moves = [policy({agent: {"observation": sticks, "action_mask": [1, 1]}})[agent] + 1 for sticks in (2, 4, 5)]
        assert moves == [2, 1, 2]


@pytest.mark.slow
def test_an_agent_remembers_through_the_others_turns():
    model = lrl.MAPPO(lrl.GRU(16), lrl.GRU(16), lr=5e-3, rollout_steps=24, update_epochs=4)
    assert toys.score(model, Secrets, 3000) == 1
    policy, env = model.policy(), Secrets()
    for seed in range(6):
        env.reset(seed), policy.reset()
        paid = 0
        for agent in env.agent_iter():
            observation, reward, terminated, _, _ = env.last()
            paid += reward
            env.step(None if terminated else policy({agent: observation})[agent])
        assert paid == 2


def test_against_a_fixed_player_the_policy_takes_each_side_and_only_its_games_count():
    with opened(Ledger, roles=AgentRoles(**AGAINST_RANDOM)) as envs:
        episodes = play(envs, Actors(map(RandomActor, envs.spaces.groups)), 4, seed=0)
    assert [np.isnan(episode.returns).tolist() for episode in episodes] == [[0, 1], [1, 0], [1, 0], [0, 1]]
    metrics = summarize(episodes, envs.spaces)
    assert [metrics[name] for name in ("win_rate", "loss_rate", "win_rate/a", "loss_rate/b")] == [0.5, 0.5, 1, 1]


def test_opponents_come_from_the_pool_in_the_share_that_was_asked_for():
    model = lrl.MAPPO(lrl.MLP([8]), lrl.MLP([8]), rollout_steps=50, batch_size=100, update_epochs=1)
    data = lrl.RolloutDataModule(Duel, 2, 400, 0, opponent_pool=2, opponent_share=0.25, opponent_interval=100)
    watch = runs.Watch(lambda _, model, batch: (batch["agents", "mask"].sum((1, 2)), model.policy().actors))
    runs.fit(model, data, callbacks=[watch])
    learners = np.concatenate([count for count, _ in watch.seen])
    assert set(learners) == {1, 4} and 0.18 < np.mean(learners == 1) < 0.32
    assert [x.tower.head.weight.tolist() for (x,) in data.stream.pool.versions] == [
        actors[0].tower.head.weight.tolist() for _, actors in watch.seen[2:]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (tictactoe, {"opponent_pool": 2, "frame_stack": 2, **AGAINST_RANDOM}),
        (partial(Duel, length=7), {"teams": {"r": "red_*", "b": "blue_*"}, "opponent_pool": 2, "opponent_share": 1}),
        (partial(Duel, length=7, continuous=True), {"fixed_agents": {"blue_*": "random"}, "action_repeat": 2}),
    ],
    ids=["turns", "pool", "fixed"],
)
def test_a_run_with_other_players_resumes_exactly(env, options):
    def fit(*callbacks, **arguments):
        small = {"rollout_steps": 5, "batch_size": 4, "update_epochs": 1, "lr": 0.05, "share_parameters": False}
        model, data = lrl.MAPPO(lrl.GRU(4), lrl.MLP([4]), **small), runs.data(env, env_kwargs={}, **options)
        runs.fit(model, data, callbacks=list(callbacks), **arguments)
        return model

    whole = fit()
    with pytest.raises(runs.CrashError):
        fit(runs.At(1, 0, runs.crash), root="run")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The episodes in progress")
        assert toys.same_weights(whole, fit(root="run", ckpt_path=runs.LAST))


def self_play_on_ranks():
    model = lrl.MAPPO(lrl.MLP([4]), lrl.MLP([4]), rollout_steps=4, batch_size=4, update_epochs=1)
    data = runs.data(Ledger, env_kwargs={}, teams={"x": "a", "y": "b"}, opponent_pool=2, **AGAINST_RANDOM)
    metrics = runs.fit(model, data, devices=2).callback_metrics
    return metrics["eval/win_rate"].item(), [weights.tolist() for weights in model.parameters()]


@pytest.mark.slow
def test_two_ranks_keep_equal_weights_and_evaluate_a_side_each():
    one, other = on_ranks(self_play_on_ranks)[1]
    assert one == other and one[0] == 0.5


def self_play_on_a_second_device():
    emulator.install()
    model = lrl.MAPPO(lrl.GRU(4), lrl.MLP([4]), rollout_steps=4, batch_size=4, update_epochs=1)
    data = runs.data(Nim, env_kwargs={}, opponent_pool=2, opponent_share=0.8, total_frames=24, **AGAINST_RANDOM)
    assert "train/win_rate" in runs.fit(model, data, accelerator=emulator.NAME, root="run").callback_metrics
    return data.stream.pool.versions[0][0].tower.head.weight.device.type


@pytest.mark.slow
def test_the_opponents_act_on_the_learners_device():
    assert result_in_child(self_play_on_a_second_device) != "cpu"


def test_self_play_with_nothing_to_measure_it_against_warns():
    with pytest.warns(UserWarning, match=r"look opposed.*eval_fixed_agents=\{'\*': 'random'\}"):
        toys.score(lrl.MAPPO(rollout_steps=8, update_epochs=1), "pettingzoo/tictactoe_v3", 64, opponent_pool=2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (partial(lrl.MAPPO, rewards="team"), {}, "rewards='team' averages over agents that step together"),
        (lrl.MAPPO, {"action_repeat": 2}, "action_repeat cannot be applied to a turn-based env"),
        (lrl.VDN, {"num_workers": 2}, "num_workers cannot be used with Nim, as self-play needs the present weights"),
        (lrl.MAPPO, {"opponent_pool": 2, "fixed_agents": {"b": "random"}}, "opponent_pool needs two sides that learn"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises(lrl.UsageError, match=message):
        toys.score(model(), Nim, 64, **options)


def test_predicted_episodes_take_the_seats_in_turn():
    data = lrl.RolloutDataModule(Ledger, eval_episodes=3)
    episodes = toys.trainer().predict(lrl.MAPPO(lrl.MLP([4]), lrl.MLP([4])), data)
    rewards = [{agent: own["rewards"].tolist() for agent, own in each.items()} for each in episodes]
    assert rewards[0] == rewards[2] != rewards[1]
    assert rewards[0] | rewards[1] == {"a": [11, 1100, 10000], "b": [-220, -22000]}
