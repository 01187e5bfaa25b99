"""An argument that is left unset comes from the checkpoint: on a resume, in a test, and with `initial_weights`."""

import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import lightning_rl as lrl
from lightning_rl.arguments import argument_defaults, to_plain
from lightning_rl.cli import main
from tests import toys
from tests.cases import AIM, AIMING_TEAM, ALGORITHMS, federation, offline
from tests.later_release import change_defaults
from tests.processes import in_child, on_ranks
from tests.runs import LAST, At, OwnNetwork, data, fit, ppo, replaying

SEEN = np.float32([[0.3, 0.6], [-0.2, 0.1]])
NET = lrl.MLP([6], "tanh")
QUICK = {"rollout_steps": 4, "batch_size": 4}


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr("lightning_rl.checkpoints.stored_settings.rank_zero_info", lines.append)
    return lines


def sac(**arguments):
    return replaying(lrl.SAC, **{"gamma": 0.9, "observation_scaling": "running", "schedule": "cosine"} | arguments)


def started(model, module=None):
    """Build a model and give it its initial weights."""
    model.build((module or data()).spaces).start_afresh()
    return model


# What is recorded.


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_description_has_every_argument(name):
    model = ALGORITHMS[name].make(NET)
    assert model.describe()["init_args"].keys() == argument_defaults(type(model)).keys()


def test_a_runs_config_repeats_it_under_other_defaults(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the command sets is undone.
    module = data("CartPole-v1", env_kwargs={}, total_frames=24)
    fit(model := lrl.DQN(prefill_frames=8, **QUICK), module, root="run")
    change_defaults(monkeypatch, lr=0.1)
    again = ["--trainer.default_root_dir", "again", "--trainer.accelerator", "cpu"]
    assert main(["fit", "--config", "run/config.yaml", *again]) == 0
    assert toys.same_weights(lrl.load_model("again/checkpoints/last.ckpt"), model)


# Resuming.


@pytest.mark.parametrize("ckpt_path", [LAST, "last"])
def test_a_bare_algorithm_resumes_exactly_under_other_defaults(ckpt_path, monkeypatch):
    fit(whole := sac(critic=None))
    fit(sac(critic=None), root="run", max_epochs=1)
    change_defaults(monkeypatch, lr=0.1, temperature=3.0)
    fit(model := lrl.SAC(), ckpt_path=ckpt_path, root="run")
    assert toys.same_weights(model, whole) and model.describe() == whole.describe()


def test_one_line_says_what_was_taken_and_is_not_the_default(said):
    fit(ppo(gamma=0.125, critic=None), root="run", max_epochs=1)
    fit(lrl.PPO(**QUICK), ckpt_path=LAST, max_epochs=2)
    assert said == [f"Unset arguments come from {LAST}: actor=MLP(hidden_sizes=[8]), gamma=0.125, update_epochs=2."]
    fit(ppo(gamma=0.25, critic=None), ckpt_path=LAST, max_epochs=2)
    assert len(said) == 1


@pytest.mark.parametrize("assigned", [False, True])
def test_a_set_argument_wins_even_at_its_default(assigned):
    fit(sac(priority_alpha=0.5, prioritized=True, weight_decay=0.25), root="run", max_epochs=1)
    model = lrl.SAC() if assigned else lrl.SAC(weight_decay=0.0)
    if assigned:
        model.weight_decay = 0.0
    fitter = fit(model, ckpt_path=LAST, max_epochs=2)
    assert (fitter.optimizers[0].param_groups[0]["weight_decay"], model.priority_alpha) == (0.0, 0.5)
    with pytest.raises(lrl.UsageError, match=r"^prioritized cannot change"):
        fit(lrl.SAC(prioritized=False), ckpt_path=LAST)


@pytest.mark.parametrize("stage", ["test", "validate"])
def test_a_bare_algorithm_evaluates_a_checkpoint(stage):
    fit(trained := sac(compile=False), root="run", max_epochs=1)
    scores = [getattr(toys.trainer(), stage)(trained, data(), verbose=False)]
    scores += [getattr(toys.trainer(), stage)(model := lrl.SAC(), data(), LAST, verbose=False)]
    assert scores[0] == scores[1] and (model.gamma, model.compile_asked) == (0.9, "auto")


def test_a_bare_federation_resumes_exactly_and_leaves_the_users_algorithm_alone(said):
    def federated():
        return lrl.Federated(replaying(prefill_frames=8, gamma=0.9), 2, merge_rule=lrl.FisherAvg())

    fit(whole := federated(), federation(AIM, 0, 1)[0])
    fit(federated(), federation(AIM, 0, 1)[0], root="run", max_epochs=1)
    model = lrl.Federated(algorithm := lrl.DDPG())
    fit(model, federation(AIM, 0, 1)[0], LAST, root="run")
    assert toys.same_weights(model, whole) and algorithm.describe() == lrl.DDPG().describe()
    assert (
        len(said) == 1 and "merge_interval=2, merge_rule=FisherAvg(), " in said[0] and "algorithm.gamma=0.9" in said[0]
    )
    assert lrl.load_model(LAST).describe() == whole.describe()


def test_a_requeued_job_finds_its_run_under_other_defaults(monkeypatch):
    fit(whole := replaying())
    for name, value in {"SLURM_JOB_ID": "42", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda command: 0)
    with pytest.raises(SystemExit):
        fit(replaying(), root="run", callbacks=[At(1, 1, lambda: signal.raise_signal(signal.SIGUSR1))])
    change_defaults(monkeypatch, lr=0.1)
    fit(model := replaying(), root="run")
    assert toys.same_weights(model, whole) and not list(Path("run").glob("version_*"))


def resume_bare(**arguments):
    fit(model := lrl.PPO(), ckpt_path=LAST, devices=2, **arguments)
    return model.gamma, model.frames, model.policy()(SEEN).tolist()


@pytest.mark.slow
def test_every_rank_and_the_process_that_forked_them_take_the_settings():
    fit(ppo(gamma=0.125), root="run", max_epochs=1)
    statuses, (first, second) = on_ranks(resume_bare)
    assert statuses == [0, 0] and first == second and first[:2] == (0.125, 72)
    assert in_child(partial(resume_bare, strategy="ddp_fork")) == (0, first)


def test_a_module_that_no_checkpoint_holds_is_asked_for():
    fit(ppo(actor=nn.Linear(2, 3)), root="run", max_epochs=1)
    with pytest.raises(lrl.UsageError, match=r"cannot hold .*Linear. Pass it again when loading: actor="):
        fit(lrl.PPO(), ckpt_path=LAST)
    fit(model := lrl.PPO(layer := nn.Linear(2, 3)), ckpt_path=LAST)
    assert model.updates == 36 and model.actors[0].tower.body is layer


@pytest.mark.parametrize("way", ["ckpt_path", "initial_weights"])
@pytest.mark.parametrize(
    ("actor", "message"),
    [
        ({"class_path": "lightning_rl.RolloutDataModule", "init_args": {"env": "theirs:Env"}}, "was not opened"),
        (to_plain(lrl.MLP([3000, 3000])), "do not fit the checkpoint's own arguments"),
    ],
)
def test_a_checkpoint_is_no_more_trusted_than_when_it_is_loaded(way, actor, message):
    fit(ppo(), root="run", max_steps=1)
    checkpoint = torch.load(LAST)
    checkpoint["lightning_rl"]["model"]["init_args"]["actor"] = actor
    torch.save(checkpoint, LAST)
    model = lrl.PPO(initial_weights=str(LAST) if way == "initial_weights" else None)
    with pytest.raises(lrl.UsageError, match=message):
        fit(model, ckpt_path=LAST if way == "ckpt_path" else None)
    assert not model.built


# What the user has done to the model stays.


class Curious(lrl.PPO):
    """Makes modules in its constructor, and objects that refer to them and to itself."""

    def __init__(self, width=3, bonus=0.0, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.predictor = nn.Linear(2, width)
        self.reward_with_bonus = partial(self.add, self.predictor, bonus)
        self.watcher = None

    def add(self, predictor, bonus):
        return self, predictor, bonus


def test_a_built_model_keeps_its_modules_and_takes_the_rest():
    def frozen(model):
        model.build(data().spaces).actors[0].tower.body.requires_grad_(False)
        return model.use_optimizer(partial(torch.optim.SGD, momentum=0.5))

    fit(frozen(sac()), root="run", max_epochs=1)
    shutil.copytree("run", "copy")
    fit(whole := frozen(sac()), ckpt_path="copy/checkpoints/last.ckpt")
    model, calls = frozen(lrl.SAC(lrl.MLP([8]), lrl.MLP([8]), observation_scaling="running")), []
    body = model.actors[0].tower.body
    body.register_forward_hook(lambda *_: calls.append(1))
    fit(model, ckpt_path=LAST)
    assert model.actors[0].tower.body is body and calls and toys.same_weights(model, whole)


def test_a_built_model_whose_networks_would_differ_is_refused_with_the_arguments_to_give():
    fit(replaying(noise_std=0.125), root="run", max_epochs=1)
    model = replaying().build(data().spaces)
    with pytest.raises(lrl.UsageError, match=r"already has networks.* Give it noise_std=0.125, or pass a model"):
        fit(model, ckpt_path=LAST)
    assert model.describe() == replaying().describe()
    fit(model := replaying(noise_std=0.125).build(data().spaces), ckpt_path=LAST)
    assert model.frames == 72


def test_what_a_constructor_made_stays_unless_the_settings_change_it():
    fit(Curious(3, 2.0, NET, gamma=0.125, **QUICK), root="run", max_steps=1)
    model = Curious(3, 2.0, NET)
    fit(model, ckpt_path=LAST, max_steps=2)
    assert (model.gamma, model.actor_network) == (0.125, NET)

    fit(Curious(bonus=2.0, **QUICK), root="other", max_steps=1)
    model = Curious()
    predictor, model.watcher = model.predictor, "mine"
    fit(model, ckpt_path="other", max_steps=2)
    assert (model.predictor, model.watcher, model.reward_with_bonus()) == (predictor, "mine", (model, predictor, 2.0))


def test_a_constructors_module_is_replaced_only_if_it_is_untouched():
    fit(Curious(width=5, **QUICK), root="run", max_steps=1)
    fit(model := Curious(), ckpt_path=LAST, max_steps=2)
    assert model.predictor.out_features == 5 and model.reward_with_bonus()[1] is model.predictor
    for touch in (lambda x: x.requires_grad_(False), lambda x: x.register_forward_hook(print)):
        touch((model := Curious()).predictor)
        with pytest.raises(lrl.UsageError, match="Give it width=5"):
            fit(model, ckpt_path=LAST)


# Initial weights.


class Plain(lrl.SAC):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.parametrize("cls", [lrl.SAC, Plain])
def test_initial_weights_of_the_same_algorithm_bring_all_that_is_not_about_the_run(cls, tmp_path):
    fit(source := sac(compile=False, replay_storage="memmap", replay_folder=str(tmp_path)), root="run", max_epochs=1)
    model = started(cls(tau=0.75, initial_weights="run"))
    own = {"tau": 0.75, "initial_weights": "run", "compile": "auto", "replay_storage": "memory", "replay_folder": None}
    assert model.describe()["init_args"] == source.describe()["init_args"] | own
    assert toys.same_weights(model.critics, source.critics) and toys.same_weights(model.actors, source.actors)


def test_a_run_from_initial_weights_resumes_and_loads_when_they_are_gone():
    fit(ppo(gamma=0.125), root="first", max_epochs=1)
    fit(whole := lrl.PPO(initial_weights="first"))
    fit(lrl.PPO(initial_weights="first"), root="run", max_epochs=1)
    shutil.rmtree("first")
    fit(model := lrl.PPO(initial_weights="first"), ckpt_path=LAST)
    assert toys.same_weights(model, whole) and lrl.load_model(LAST).gamma == 0.125


def cloned(env=AIM, actor=NET):
    model = lrl.BC(actor, observation_scaling="none", batch_size=4, lr=0.03, weight_decay=0.5)
    fit(model, offline(env, 0, 1)[0], root="run", max_steps=3)
    return model


@pytest.mark.parametrize("cls", [lrl.PPO, lrl.SAC, lrl.TD3, lrl.XQC, lrl.REINFORCE, lrl.IQL])
def test_a_bare_algorithm_starts_from_a_clone_and_takes_only_what_its_weights_depend_on(cls, said):
    clone = cloned()
    model = started(cls(initial_weights="run"))
    np.testing.assert_allclose(model.policy()(SEEN), clone.policy()(SEEN), atol=1e-4)
    assert model.describe() == cls(NET, observation_scaling="none", initial_weights="run").describe()
    assert said == [
        "Unset arguments come from run: actor=MLP(hidden_sizes=[6], activation='tanh'), observation_scaling='none'."
    ]


def test_dqn_acts_by_a_clones_network():
    clone = cloned(toys.Recall, OwnNetwork(4))
    model = started(lrl.DQN(initial_weights="run"), data(toys.Recall, env_kwargs={}))
    assert toys.same_weights(model.actors[0].tower, clone.actors[0].tower)


def test_a_critics_settings_are_taken_only_where_it_carries_over():
    source = lrl.IQL(NET, lrl.MLP([7]), batch_size=4, gamma=0.125, center_rewards=False)
    fit(source, offline(AIM, 0, 1)[0], root="run", max_steps=3)
    model = started(lrl.TD3(initial_weights="run"))
    actions = source.policy()(SEEN)
    np.testing.assert_allclose(model.value_of(SEEN, actions), source.value_of(SEEN, actions), atol=1e-5)
    assert not model.center_rewards and model.gamma == lrl.TD3().gamma
    for cls in (lrl.PPO, lrl.XQC):
        expected = cls(NET, observation_scaling=source.scaling, initial_weights="run")
        assert started(cls(initial_weights="run")).describe() == expected.describe()


def test_a_critic_that_was_a_plain_module_starts_afresh():
    fit(source := ppo(critic=nn.Linear(2, 3)), root="run", max_steps=1)
    assert toys.same_weights(started(lrl.PPO(initial_weights="run")).actors, source.actors)


def test_a_team_brings_the_settings_of_its_actors():
    module = partial(data, AIMING_TEAM, env_kwargs={}, teams={"all": ["robot_0", "robot_1"]})
    fit(source := lrl.MAPPO(NET, NET, agent_ids=True, gamma=0.125, **QUICK), module(), root="run", max_steps=1)
    model = started(lrl.MAPPO(initial_weights={"all": "run"}), module())
    assert toys.same_weights(model.actors, source.actors)
    assert model.describe() == lrl.MAPPO(NET, agent_ids=True, initial_weights={"all": "run"}).describe()


def test_a_federation_starts_from_a_plain_run_and_a_plain_run_from_a_federation():
    fit(replaying(prefill_frames=8, gamma=0.125), root="first", max_epochs=1)
    fit(model := lrl.Federated(lrl.DDPG(initial_weights="first"), 2), federation(AIM, 0, 1)[0], root="run", max_steps=1)
    shutil.rmtree("first")
    assert toys.same_weights(lrl.load_model(LAST), model)
    plain = started(lrl.DDPG(initial_weights=str(LAST)))
    assert plain.gamma == 0.125 and toys.same_weights(plain.actors, model.actors)


def test_the_command_takes_from_initial_weights_what_no_flag_sets(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what the command sets is undone.
    source = ppo(gamma=0.125, entropy_weight=0.5)
    fit(source, data("CartPole-v1", env_kwargs={}), root="first", max_steps=1)
    words = "fit --model PPO --model.initial_weights first --model.entropy_weight 0 --data.env CartPole-v1"
    words += " --data.total_frames 32 --data.eval_episodes 1 --trainer.default_root_dir run --trainer.accelerator cpu"
    assert main(words.split()) == 0
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_args"]
    assert saved == source.describe()["init_args"] | {"entropy_weight": 0, "initial_weights": "first"}
