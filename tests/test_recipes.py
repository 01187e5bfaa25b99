import pytest

from lightning_rl.cli import main
from lightning_rl.cli.config_files import read_config, recipes_folder

RECIPES = sorted(
    path.relative_to(recipes_folder()).with_suffix("").as_posix() for path in recipes_folder().glob("*/*.yaml")
)
# Offline and federated recipes are started by their own tests.
ONLINE = [name for name in RECIPES if read_config(name)["data"].get("class_path") == "RolloutDataModule"]


@pytest.mark.parametrize("recipe", ONLINE)
def test_every_recipe_starts(recipe, capsys):
    """Make one update and one evaluation with the recipe's env, networks and arguments, on a small rollout."""
    family = recipe.partition("/")[0]
    small = {"data.num_envs": 2, "data.num_workers": 0, "data.eval_episodes": 1, "data.eval_max_episode_steps": 8}
    if family in ("ppo", "mappo"):
        small |= {"model.rollout_steps": 16, "model.batch_size": 32}
    elif family != "reinforce":
        small |= {"model.prefill_frames": 8, "model.replay_size": 1000}
    flags = [f"--{key}={value}" for key, value in small.items()]
    assert (
        main(["fit", "--config", recipe, "--model.compile=false", "--trainer.fast_dev_run=true", *flags, "--json"]) == 0
    )
    assert '"eval/return"' in capsys.readouterr().out
