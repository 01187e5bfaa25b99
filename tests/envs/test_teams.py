import json
import warnings
from functools import partial

import numpy as np
import pytest
import torch

import lightning_rl as lrl
from lightning_rl.cli import main
from lightning_rl.data.opponents import opposed_pair
from lightning_rl.envs.roles import AgentRoles
from tests import runs, toys
from tests.data.rollouts import collector
from tests.envs.games import Duel, blue_is_right, blue_is_wrong
from tests.envs.helpers import opened, play
from tests.structured import Drive

TEAMS = {"red": ["red_*"], "blue": ["blue_*"]}


def mappo(**arguments):
    return lrl.MAPPO(lrl.MLP([8]), lrl.MLP([8]), **{"lr": 1e-2, "rollout_steps": 16, "update_epochs": 4} | arguments)


def duel(frames=128, env=Duel, **arguments):
    return lrl.RolloutDataModule(env, total_frames=frames, frames_per_epoch=frames, **{"seed": 0} | arguments)


def answers(policy, agent):
    return [policy({agent: np.float32([sign])})[agent] for sign in (-1, 1)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The checkpoint of two teams that have both learned their answers, from team rewards."""
    root = tmp_path_factory.mktemp("duel")
    runs.fit(mappo(rewards="team", share_parameters=False), duel(1500, teams=TEAMS), root=root)
    return root / "checkpoints" / "last.ckpt"


def test_each_team_has_its_own_weights_and_its_own_team_reward(trained):
    policy = lrl.load_policy(trained)
    assert [(x.name, x.agents) for x in policy.spaces.groups] == [(x, (f"{x}_0", f"{x}_1")) for x in ("red", "blue")]
    assert (answers(policy, "red_1"), answers(policy, "blue_0")) == ([0, 1], [1, 0])


def test_returns_and_win_rates_follow_each_episodes_result():
    with opened(partial(Duel, red=3), roles=AgentRoles(TEAMS)) as envs:
        leads = play(envs, 20)["red", "reward"][:, :, 0, 0].ravel()
        episodes = envs.statistics.finished
    assert set(np.sign(leads)) == {-1, 0, 1}
    for lead, episode in zip(leads, episodes, strict=True):
        wanted = {"return/red": lead, "return/blue": -lead, "win_rate/red": lead > 0, "loss_rate/red": lead < 0}
        wanted |= {"win_rate/blue": lead < 0, "loss_rate/blue": lead > 0}
        assert episode.info == pytest.approx({name: float(value) for name, value in wanted.items()})


def test_equal_returns_are_a_draw_between_teams_of_any_size():
    class Even(Duel):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, dict.fromkeys(rewards, 0.1), *rest

    with opened(partial(Even, red=3, blue=1), roles=AgentRoles(TEAMS, {"blue": "random"})) as envs:
        play(envs, 1)
        assert [value for name, value in envs.statistics.finished[0].info.items() if "_rate" in name] == [0] * 6


@pytest.mark.parametrize("order", [1, -1])
def test_the_narrowest_entry_says_who_plays_an_agent(order):
    given = dict([("blue_1", "one"), ("blue", "team"), ("*", "all")][::order])
    roles = AgentRoles(TEAMS, eval_fixed_agents=given).roles(Duel().possible_agents, "Duel")
    assert roles.eval_fixed == {"red_0": "all", "red_1": "all", "blue_0": "team", "blue_1": "one"}


@pytest.mark.parametrize(
    ("options", "monitor"),
    [
        ({}, "eval/return/red"),
        ({"best_metric": "eval/win_rate/blue"}, "eval/win_rate/blue"),
        ({"eval_fixed_agents": {"red": "random"}}, "eval/return"),
    ],
)
def test_one_team_picks_the_best_checkpoint(options, monitor):
    fitter = runs.fit(mappo(), duel(teams=TEAMS, **options), root="run")
    assert fitter.checkpoint_callback.monitor == monitor
    assert fitter.checkpoint_callback.best_model_score == fitter.callback_metrics[monitor]


def test_opposed_rewards_are_warned_of_only_without_teams():
    with pytest.warns(UserWarning, match="'red_0' and 'blue_0' in Duel look opposed.*Give teams"):
        runs.fit(mappo(), duel())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*look opposed")
        runs.fit(mappo(), duel(teams=TEAMS))
        runs.fit(mappo(), duel(env=toys.Team))


def test_returns_look_opposed_if_they_move_against_each_other():
    one, other, noise = np.random.default_rng(0).normal(size=(3, 40))
    assert opposed_pair(np.column_stack([other, one, 5 - 3 * one + noise])) == (1, 2)
    assert opposed_pair(np.column_stack([other, one, np.ones(40)])) is None
    assert opposed_pair(np.zeros((40, 2))) is None


def test_a_team_learns_against_one_function_and_is_evaluated_against_another():
    others = {"fixed_agents": {"blue": blue_is_right}, "eval_fixed_agents": {"blue_*": blue_is_wrong}}
    metrics = runs.fit(model := mappo(), duel(1500, teams=TEAMS, info_keys=["right"], **others)).callback_metrics
    assert model.spaces.agents == ("red_0", "red_1")
    assert -0.1 < metrics["train/return"] <= 0
    names = ("return", "return/blue", "return/blue_0", "win_rate", "win_rate/red", "loss_rate/blue", "right")
    assert [metrics[f"eval/{name}"] for name in names] == [1, -1, -1, 1, 1, 1, 1]


@pytest.mark.parametrize("form", [str, lambda path: path, lrl.load_policy])
def test_a_checkpoint_plays_its_own_team(trained, form):
    source = collector(Duel, steps=30, roles=AgentRoles(TEAMS, {"blue": form(trained)}))
    data = source.collect()
    right = (data["red", "action"] == (data["red", "observation"] > 0)).float()
    assert torch.equal(data["next", "red", "reward"][:, :, 0], right.mean(2) - 1)


def test_a_fixed_policy_keeps_its_memory_and_its_frames_as_it_does_on_its_own():
    model = lrl.PPO(lrl.GRU(8)).build(lrl.RolloutDataModule(toys.Aim, frame_stack=2).spaces)
    torch.nn.init.normal_(model.actors[0].tower.head.weight)
    seen = []

    class Watched(toys.Team):
        def step(self, actions):
            seen.append((self, self.envs["robot_1"].steps, self.seen["robot_1"], actions["robot_1"]))
            return super().step(actions)

    with opened(partial(Watched, length=3), roles=AgentRoles(fixed_agents={"robot_1": model.policy()})) as envs:
        play(envs, 6)
    alone = model.policy()
    for _, step, observation, action in (row for row in seen if row[0] is envs.backend.inner.envs[1]):
        if step == 0:
            alone.reset()
        assert alone(observation) == pytest.approx(action, abs=1e-5)


def test_fixed_players_give_actions_in_the_spaces_own_structure():
    env = partial(toys.Team, Drive, n=4)
    policy = lrl.PPO().build(lrl.RolloutDataModule(Drive).spaces).policy()
    players = {"robot_1": policy, "robot_2": "random", "robot_3": lambda observation: policy(observation)}
    source = collector(env, steps=2, roles=AgentRoles(fixed_agents=players))
    source.collect()  # The env asserts that each action is in its space.
    assert source.take_episodes()[0].info.keys() == {f"return/{agent}" for agent in players}


def test_the_others_play_on_when_the_learners_have_left():
    asked = []

    def legal(observation, action_mask):
        return asked.append(action_mask) or 1

    source = collector(toys.Shifts, num_envs=1, steps=2, roles=AgentRoles(fixed_agents={"worker_[12]": legal}))
    assert source.collect()["next", "worker", "reward"].ravel().tolist() == [1, 7]
    (episode,) = source.take_episodes()
    assert episode.info == {"return/worker_1": 4, "return/worker_2": 3} and asked[0].tolist() == [0, 1, 1]


class Respawning(toys.Shifts):
    """Worker 0 is terminated at step 1, and is back after step 2. All see the same, and end at step 3."""

    possible_agents = ("worker_0", "worker_1")

    def _show(self, agents):
        return {agent: {"observation": np.float32([1]), "action_mask": np.ones(3, np.int8)} for agent in agents}

    def step(self, actions):
        self.steps += 1
        self.agents = [["worker_1"], ["worker_0", "worker_1"], []][self.steps - 1]
        ended = {agent: agent not in self.agents for agent in actions}
        return self._show(self.possible_agents), dict.fromkeys(actions, 1.0), ended, {}, {}


def test_a_learner_that_comes_back_while_the_others_play_starts_a_new_life():
    data = collector(Respawning, num_envs=1, steps=2, roles=AgentRoles(fixed_agents={"worker_1": "random"})).collect()
    assert data["next", "done"].ravel().tolist() == [False, True]
    assert data["next", "worker", "terminated"].all() and data["worker", "is_init"].all()


def test_a_fixed_policy_that_comes_back_has_an_empty_memory():
    policy = lrl.MAPPO(lrl.GRU(8)).build(lrl.RolloutDataModule(Respawning).spaces).policy()
    starts = []
    policy.actors[0].register_forward_pre_hook(lambda _, inputs: starts.append(inputs[0]["is_init"].item()))
    collector(Respawning, num_envs=1, steps=3, roles=AgentRoles(fixed_agents={"worker_0": policy})).collect()
    assert starts == [True, True]


@pytest.mark.slow
def test_actor_processes_play_fixed_agents_and_report_win_rates():
    data = duel(64, teams=TEAMS, fixed_agents={"blue": "tests.envs.games:blue_is_right"}, num_workers=1)
    metrics = runs.fit(lrl.VDN(lrl.MLP([4]), prefill_frames=32), data).callback_metrics
    assert metrics["train/win_rate/red"] == 0 < metrics["train/win_rate/blue"]


def test_a_torchrl_env_has_teams_if_its_groups_do():
    groups = {"adversary": "adversary_*", "prey": "agent_*"}
    with opened("vmas/simple_tag", roles=AgentRoles(groups), max_episode_steps=2) as envs:
        play(envs, 2)
        assert [x.team for x in envs.spaces.groups] == list(groups) and "win_rate/prey" in envs.statistics.finished[
            0
        ].info
    with pytest.raises(lrl.UsageError, match="teams divides the group 'agents'"):
        opened("vmas/navigation", roles=AgentRoles({"a": "agent_[01]", "b": "agent_[23]"}))


def test_one_team_starts_from_a_checkpoint_and_the_other_afresh(trained):
    spaces = duel(teams={"left": "red_*", "right": "blue_*"}).spaces
    model = mappo(share_parameters=False).build(spaces)
    fresh = model.policy()
    model.load_weights({"right": trained})
    assert toys.same_weights(model.actors[1], lrl.load_policy(trained).actors[1])
    assert toys.same_weights(model.actors[0], fresh.actors[0])
    with pytest.raises(lrl.UsageError, match=r"no team 'blue'\. It has left, right"):
        model.load_weights({"blue": trained})
    with pytest.raises(lrl.UsageError, match="does not fit this model"):
        mappo().build(spaces).load_weights({"right": trained})


def test_a_run_with_one_team_can_start_from_the_second_of_two(trained):
    model = mappo(share_parameters=False, lr=1e-9, initial_weights={"blue": str(trained)})
    metrics = runs.fit(model, duel(teams=TEAMS, fixed_agents={"red": blue_is_right})).callback_metrics
    assert metrics["eval/win_rate/blue"] == 1


@pytest.mark.parametrize("agent", ["red_1", "blue_0"])
def test_one_agent_is_exported_alone(trained, agent, capsys):
    assert main(["export", str(trained), "--agent", agent, "-o", "one.pt2", "--batch_size", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == {"observation": {"shape": [2, 1], "dtype": "float32"}}
    (actions,) = torch.export.load("one.pt2").module()(torch.tensor([[-1.0], [1.0]]))
    assert actions.tolist() == answers(lrl.load_policy(trained), agent)


def test_the_command_evaluates_against_other_players_and_imports_none_that_a_checkpoint_names(capsys):
    flags = ["--model=MAPPO", "--model.rollout_steps=8", "--data.env=mpe2/simple_tag_v4", "--data.total_frames=64"]
    flags += ["--data.teams={hunters: adversary_*, prey: [agent_0]}", "--data.eval_episodes=1"]
    flags += ["--data.fixed_agents={prey: 'tests.envs.games:blue_is_right'}", "--trainer.default_root_dir=run"]
    assert main(["fit", *flags]) == 0
    capsys.readouterr()
    assert main(["evaluate", str(runs.BEST)]) != 0
    assert "--fixed_agents '{prey: module:function}'" in capsys.readouterr().err
    assert main(["evaluate", str(runs.BEST), "--episodes=2", "--fixed_agents={prey: random}", "--json"]) == 0
    assert {"return/prey", "win_rate/hunters"} < json.loads(capsys.readouterr().out).keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teams": {"red": "red_*"}}, "'blue_0' of Duel is in no team"),
        ({"teams": {"red": "red_*", "all": "*"}}, "'red_0' of Duel is in 'red' and 'all'"),
        ({"teams": {"red": "red", "blue": "blue_*"}}, "'red', which matches no agent.*Its agents are red_0, blue_0"),
        ({"teams": {"red_0": "red_*", "blue": "blue_*"}}, "'red_0' has the name of an agent"),
        ({"teams": ["red_*", "blue_*"]}, "teams must give each team's agents"),
        ({"teams": TEAMS, "fixed_agents": {"bleu": "random"}}, "Did you mean 'blue'"),
        ({"fixed_agents": {"*": "random"}}, "leaves no agent of Duel to learn"),
        ({"fixed_agents": {"red_0": 1}}, "fixed_agents must give a function, a checkpoint or 'random'"),
        ({"eval_fixed_agents": {"red_0": "gone.ckpt"}}, "no checkpoint file at gone.ckpt"),
        ({"fixed_agents": {"red_0": lambda _: 2}}, r"plays 'red_0' returned 2, which is not in Discrete\(2\)"),
        ({"env": toys.Aim, "teams": TEAMS}, "teams is for envs with many agents"),
        ({"env": "vmas/navigation", "fixed_agents": {"agent_0": "random"}}, "is a TorchRL env"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    model = mappo()
    with pytest.raises(lrl.UsageError, match=message):
        runs.fit(model, duel(**options))
    assert model.updates == 0


def test_vdn_trains_one_team_only():
    with pytest.raises(lrl.UsageError, match="VDN adds all agents' rewards up, so it trains one team and not red and"):
        lrl.VDN().build(duel(teams=TEAMS).spaces)


def test_a_checkpoint_with_other_spaces_is_refused(trained):
    with pytest.raises(lrl.UsageError, match="plays 'blue_0' has no actor for"):
        runs.fit(mappo(), duel(env=partial(Duel, continuous=True), fixed_agents={"blue_*": trained}))
