import inspect
import re
from pathlib import Path

import lightning as L
import pytest

import lightning_rl as lrl
from lightning_rl.arguments import argument_defaults
from lightning_rl.foreign_names import FOREIGN
from tests.cli.conftest import command  # noqa: F401

PAGE = (Path(__file__).parents[1] / "docs" / "coming-from.md").read_text()


@pytest.mark.parametrize(
    ("cls", "name", "hint"),
    [
        (lrl.PPO, "n_steps", " Did you mean 'rollout_steps'?"),
        (lrl.MAPPO, "n_epochs", " Did you mean 'update_epochs'?"),
        (lrl.PPO, "ent_coef", " Did you mean 'entropy_weight'?"),
        (lrl.SAC, "ent_coef", " Did you mean 'temperature'?"),
        (lrl.DQN, "exploration_fraction", " Did you mean 'epsilon_frames'? It counts frames."),
        (lrl.PPO, "total_timesteps", " Did you mean 'data.total_frames', an argument of the DataModule?"),
        (lrl.RolloutDataModule, "n_steps", " Did you mean 'model.rollout_steps', an argument of the algorithm?"),
        (lrl.RolloutDataModule, "n_envs", " Did you mean 'num_envs'?"),
        (lrl.TrajectoryDataModule, "env", " Did you mean 'eval_env'?"),
        (lrl.SAC, "policy_frequency", ""),
        (lrl.MLP, "alpha", ""),
    ],
)
def test_a_foreign_argument_gets_the_name_that_this_class_has(cls, name, hint):
    with pytest.raises(lrl.UsageError) as refused:
        cls(**{name: 1})
    assert str(refused.value) == f"{cls.__name__} has no argument {name!r}.{hint}"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("fit --model.n_steps 8", "model.n_steps is not a setting of PPO. Did you mean 'rollout_steps'?"),
        ("fit --n_steps 8", "Did you mean 'model.rollout_steps'?"),
        ("fit --model DQN --n_steps 8", "Did you mean 'model.n_steps'?"),
        ("fit --model SAC --ent-coef 0.1", "Did you mean 'model.temperature'?"),
        ("fit --gae-lambda 0.9", "Did you mean 'model.gae_lambda'?"),
        ("fit --anneal-lr true", "Did you mean 'model.schedule'? It is 'linear' or 'constant'."),
        ("fit --trainer.total_timesteps 8", "Did you mean 'data.total_frames'"),
        ("fit --optimizer SGD --optimizer.learning_rate 1", "Did you mean 'lr'?"),
        ("sweep --grid model.n_steps 8 16", "Did you mean 'rollout_steps'?"),
        ("sweep --total-timesteps 8", "Did you mean 'data.total_frames'?"),
    ],
)
def test_a_foreign_flag_gets_ours(command, words, said):  # noqa: F811
    name, *rest = words.split()
    assert said in command.refusal(name, "--config", "tiny.yaml", *rest)


def test_every_hint_names_a_setting():
    classes = {"model": (lrl.PPO, lrl.DQN, lrl.TD3, lrl.SAC), "data": (lrl.RolloutDataModule, lrl.TrajectoryDataModule)}
    settings = {f"{section}.{name}" for section, own in classes.items() for x in own for name in argument_defaults(x)}
    settings |= {f"trainer.{name}" for name in inspect.signature(L.Trainer).parameters}
    assert {key for keys, _ in FOREIGN.values() for key in keys} <= settings


def test_the_page_s_table_agrees_with_the_hints():
    rows = re.findall(r"^\|(.*?)\|(.*?)\| `((?:model|data|trainer)\.\w+)`", PAGE, re.M)
    assert len(rows) > 30
    for sb3, cleanrl, ours in rows:
        for name in set(re.findall(r"`(\w+)`", sb3 + cleanrl)) - {ours.partition(".")[2]}:
            assert ours in FOREIGN[name][0]
