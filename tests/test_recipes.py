import pytest

from lightning_rl.checkpoints.format import read_checkpoint
from lightning_rl.cli import main
from lightning_rl.compile.update import CompiledUpdate
from lightning_rl.settings.config_files import read_config, recipes_folder

pytestmark = pytest.mark.slow

RECIPES = sorted(
    path.relative_to(recipes_folder()).with_suffix("").as_posix() for path in recipes_folder().glob("*/*.yaml")
)
# Offline and federated recipes are started by their own tests.
ONLINE = [name for name in RECIPES if read_config(name)["data"].get("class_path") == "RolloutDataModule"]


def fit(recipe, settings):
    """Run a recipe with its env, networks and arguments, on small rollouts and one short evaluation."""
    family = recipe.partition("/")[0]
    small = {"data.num_envs": 2, "data.eval_episodes": 1, "data.eval_max_episode_steps": 8}
    if family in ("ppo", "mappo"):
        small |= {"model.rollout_steps": 16, "model.batch_size": 32}
    elif family != "reinforce":
        small |= {"model.prefill_frames": 8, "model.replay_size": 1000}
    flags = [f"--{key}={value}" for key, value in (small | settings).items()]
    assert main(["fit", "--config", recipe, *flags, "--json"]) == 0


@pytest.mark.parametrize("recipe", ONLINE)
def test_every_recipe_starts(recipe, capsys):
    fit(recipe, {"model.compile": "false", "data.num_workers": 0, "trainer.fast_dev_run": "true"})
    assert '"eval/return"' in capsys.readouterr().out


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_names_its_accelerator(recipe):
    assert read_config(recipe)["trainer"]["accelerator"] in ("cpu", "auto")


def test_a_compiled_recipe_makes_every_update_as_a_graph(monkeypatch):
    calls, call = [], CompiledUpdate.__call__
    monkeypatch.setattr(CompiledUpdate, "__call__", lambda *args: calls.append(call(*args)) or calls[-1])
    fit("ppo/hopper", {"data.total_frames": 64, "model.update_epochs": 3, "trainer.default_root_dir": "run"})
    assert len(calls) == read_checkpoint("run/checkpoints/last.ckpt")["global_step"] == 2 * 3


def test_a_recipe_with_actor_processes_trains_on_their_frames(capsys):
    fit(
        "ddpg/walker_run_r2d2",
        {"data.total_frames": 400, "model.updates_per_frame": 0.01, "trainer.default_root_dir": "run"},
    )
    assert '"eval/return"' in capsys.readouterr().out
    assert read_config("run/config.yaml")["data"]["init_args"]["num_workers"] == 2
    assert read_checkpoint("run/checkpoints/last.ckpt")["global_step"] > 0
