"""A token or a password is used, is written nowhere, and is asked for again."""

import sys
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import lightning_rl as lrl
from lightning_rl.arguments import SECRET, to_plain, to_plain_with_secrets, unsaved
from tests import runs, toys
from tests.cli.own_code import TOKEN, Guarded, files_with_token

GIVEN = ("--data.env_kwargs.api_token", TOKEN)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Guarded-v0", gym.envs.registration.EnvSpec("Guarded-v0", Guarded))


@pytest.mark.parametrize(
    "kwargs",
    [
        *({name: TOKEN} for name in ("token", "API_TOKEN", "dbPassword", "client_secret", "api_key", "apikey", "auth")),
        {"headers": {"X-API-Key": TOKEN}},
        {"headers": OrderedDict(Authorization=TOKEN)},
        {"credentials": {"key": TOKEN, "port": 80}},
        {"auth": (TOKEN, 1)},
        {"password": TOKEN.encode()},
        {"database": f"postgresql://ann:{TOKEN}@host/plant"},
        {"client": {"class_path": "plant.Client", "init_args": {"token": TOKEN}}},
    ],
)
def test_a_secret_is_known_by_a_whole_word(kwargs):
    for argument in ({"env_kwargs": kwargs}, {"client_env_kwargs": [kwargs]}, {"wrappers": [{"own.Login": kwargs}]}):
        plain = to_plain(argument)
        assert unsaved(plain) == [SECRET] and TOKEN not in str(plain) and TOKEN.encode().hex() not in str(plain)


def test_all_else_is_kept():
    kwargs = {"tokenizer": "bpe", "max_tokens": 5, "token": 3, "secretary": "ann", "key": "C", "author": "bo"}
    kwargs |= {
        "password": "",
        "url": "http://host:80/a@b",
        "secret": np.eye(2),
        "api_token": {"class_path": "own.read"},
    }
    names = {"categories": {"token": ["a"]}, "fixed_agents": {"secret_agent": "random"}}
    arguments = names | {"env_kwargs": kwargs, "wrappers": [{"own.TokenBucket": {"unit": "s"}}]}
    assert to_plain(arguments) == to_plain_with_secrets(arguments)


def test_the_commands_ask_for_it_again_and_work_once_it_is_given(command):
    assert command.report("fit", "-c", "tiny.yaml", "--data.env=Guarded-v0", *GIVEN)["eval/return"] == 3
    resume = ("fit", "--ckpt_path", "run", "--data.total_frames=72")
    for words in (resume, (*resume, "-c", "run/config.yaml"), ("fit", "-c", "run/config.yaml")):
        assert "Give it again with --data.env_kwargs.api_token" in command.refusal(*words)
    assert command.report(*resume, "--data.env_kwargs.api_token", TOKEN)["eval/return"] == 3
    for words in (("evaluate", "run"), ("collect", "run", "-o", "log.pkl")):
        assert "--env_kwargs '{api_token: ...}'" in command.refusal(*words)
        assert command(*words, "--episodes=1", "--env_kwargs", f"{{api_token: {TOKEN}}}") == 0
    assert command("fit", "-c", "tiny.yaml", *GIVEN, "--print_config") == 0 and TOKEN not in command.out
    assert files_with_token() == []
    Path("mine.yaml").write_text(f"data.env_kwargs.api_token: {TOKEN}")
    assert command.report("evaluate", "run", "--config=mine.yaml", "--config=run/config.yaml")["return"] == 3


def test_a_secret_within_a_mapping_is_given_alone(command):
    command.report(
        "fit", "-c", "tiny.yaml", "--data.env=Guarded-v0", f"--data.env_kwargs.login={{user: ann, password: {TOKEN}}}"
    )
    assert "'{login: {password: ...}}'" in command.refusal("evaluate", "run")
    assert "login.password is a secret" in command.refusal("evaluate", "run", "--env_kwargs", "{login: {user: bo}}")
    assert command.report("evaluate", "run", "--env_kwargs", f"{{login: {{password: {TOKEN}}}}}")["return"] == 3


def test_a_script_s_resume_asks_for_it_and_takes_a_new_one_for_the_same_env(recwarn):
    runs.fit(runs.ppo(), runs.data(Guarded, env_kwargs={"api_token": TOKEN}), root="run")
    assert files_with_token() == []
    with pytest.raises(lrl.UsageError, match="The run had api_token, a secret"):
        runs.fit(runs.ppo(), runs.data(Guarded), root="run", ckpt_path=runs.LAST)
    runs.fit(runs.ppo(), runs.data(Guarded, env_kwargs={"api_token": "another"}), root="run", ckpt_path=runs.LAST)
    assert not [warning for warning in recwarn if "env_kwargs" in str(warning.message)]


def test_a_run_that_was_saved_with_its_secret_resumes_and_drops_it(command):
    last = command.report("fit", "-c", "tiny.yaml", "--data.env=Guarded-v0", *GIVEN)["last"]
    checkpoint = torch.load(last)
    section = checkpoint["lightning_rl"]
    section["config"]["data"]["init_args"]["env_kwargs"] = section["data"]["env_kwargs"] = {"api_token": TOKEN}
    torch.save(checkpoint, last)
    assert command.report("fit", "--ckpt_path", last, "--data.total_frames=72")["eval/return"] == 3
    assert TOKEN not in command.err and "env_kwargs" not in command.err and files_with_token() == []


def test_a_federation_s_files_hold_none():
    client = lrl.DQN(critic=lrl.MLP([4]), batch_size=4, prefill_frames=4)
    each = [{"api_token": TOKEN}, {"api_token": TOKEN, "table": np.zeros(10**5)}]
    data = lrl.FederatedDataModule(Guarded, each, held_out_env_kwargs=each[:1], total_frames=8, eval_episodes=1)
    trainer = L.Trainer(accelerator="cpu", default_root_dir="run", enable_progress_bar=False)
    trainer.fit(lrl.Federated(client), data)
    assert trainer.callback_metrics["eval/return"] == 3 and files_with_token() == []


class OwnData(lrl.RolloutDataModule):
    def __init__(self, password, **kwargs):
        super().__init__(lambda: Guarded(self.hparams.password), num_envs=2, total_frames=16, eval_episodes=1, **kwargs)
        self.save_hyperparameters("password")


class OwnModel(lrl.PPO):
    def __init__(self, api_token="", bonus=0.5, **kwargs):
        super().__init__(**{"rollout_steps": 4, "batch_size": 8} | kwargs)
        if api_token:
            self.save_hyperparameters("api_token")


def test_a_subclass_keeps_its_own_hyperparameters_and_no_logger_gets_them():
    model, data = OwnModel(TOKEN), OwnData(TOKEN)
    toys.trainer(logger=CSVLogger("tested")).test(model, data, verbose=False)
    L.Trainer(accelerator="cpu", default_root_dir="run", enable_progress_bar=False).fit(model, data)
    assert (model.hparams.api_token, data.hparams.password, files_with_token()) == (TOKEN, TOKEN, [])
    with pytest.raises(lrl.UsageError, match=r"cannot hold a secret. Pass it again when loading: api_token="):
        lrl.load_model("run")
    assert lrl.load_model("run", api_token="new").hparams.api_token == "new"


def test_hyperparameters_come_back_as_saved():
    model = OwnModel(bonus=2.0, gamma=0.9)
    model.hparams.site = "north"
    runs.fit(model, runs.data(toys.Counting), root="run")
    loaded = OwnModel.load_from_checkpoint(runs.LAST)
    assert loaded.hparams == model.hparams and (loaded.hparams.bonus, loaded.hparams.site) == (2.0, "north")
    assert OwnModel.load_from_checkpoint(runs.LAST, bonus=3.0).hparams == model.hparams | {"bonus": 3.0}


def test_trackers_see_no_secret_in_the_command_line_and_further_ranks_still_get_it(command, monkeypatch):
    seen = []

    def fit(trainer, model, data, ckpt_path):
        seen.append((" ".join(sys.argv), data.maker.kwargs))
        if len(seen) == 1:
            assert command(*sys.argv[1:]) == 0  # As Lightning starts a rank.

    words = ["fit", "-c", "tiny.yaml", *GIVEN]
    monkeypatch.setattr(L.Trainer, "fit", fit)
    monkeypatch.setattr(sys, "argv", ["lightning-rl", *words])
    assert command(*words) == 0
    assert [(TOKEN in line, kwargs) for line, kwargs in seen] == [(False, {"api_token": TOKEN})] * 2


def test_an_error_of_gymnasium_s_does_not_repeat_it(command):
    assert TOKEN not in command.refusal("fit", "-c", "tiny.yaml", *GIVEN)
