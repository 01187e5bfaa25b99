"""The score of BenchMARL's MAPPO on the batched simple_spread, with the settings of one of our GRU recipes.

It standardises advantages and lowers the learning rate on a line, as we do. It differs in that it learns from whole
episodes, squashes continuous actions by tanh, and scales neither observations nor values.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments.vmas.common import VmasClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from timing import Settings, main
from torchrl.data import Composite

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks.scores.batched_spread import AGENTS, STEPS, BatchedSpread

REWARD, EPISODES = ("next", "agent", "reward"), 200


class Task(VmasClass):
    """A batched env with a state."""

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any) -> Any:
        return lambda: BatchedSpread(num_envs, continuous_actions)

    def group_map(self, env: Any) -> dict[str, list[str]]:
        return {"agent": [f"agent_{number}" for number in range(AGENTS)]}

    def observation_spec(self, env: Any) -> Composite:
        return Composite(agent=env.full_observation_spec_unbatched["agent"])

    def state_spec(self, env: Any) -> Composite:
        return Composite(state=env.full_observation_spec_unbatched["state"])

    def info_spec(self, env: Any) -> None:
        return None


class AsOurs(Callback):
    """Adds what BenchMARL has no setting for, and keeps the returns of its evaluations."""

    def __init__(self, model: Settings) -> None:
        super().__init__()
        self.model, self.returns = model, {}

    def on_setup(self) -> None:
        loss = self.experiment.losses["agent"]
        loss.normalize_advantage, loss.normalize_advantage_exclude_dims = True, ()

    def on_batch_collected(self, batch: Any) -> None:
        if self.model["rewards"] == "team":
            batch[REWARD] = batch[REWARD].mean(-2, keepdim=True).expand_as(batch[REWARD])
        left = 1 - (self.experiment.total_frames - batch.numel()) / self.experiment.config.max_n_frames
        for optimizer in self.experiment.optimizers["agent"].values():
            optimizer.param_groups[0]["lr"] = left * self.model["lr"]

    def on_evaluation_end(self, rollouts: list[Any]) -> None:
        self.returns[self.experiment.total_frames] = STEPS * torch.stack(rollouts)[REWARD].mean().item()


def make_network(ours: Settings) -> Any:
    """Return the network that both recipes have: normalised dense layers, and then a GRU."""
    memory = GruConfig.get_from_yaml()
    memory.hidden_size, memory.mlp_num_cells = ours["hidden_size"], []
    sizes = ours["before"]["init_args"]["hidden_sizes"]
    dense = MlpConfig(sizes, torch.nn.Linear, torch.nn.ReLU)
    dense.norm_class, dense.norm_kwargs = torch.nn.LayerNorm, {"normalized_shape": sizes[-1]}
    return SequenceModelConfig([dense, memory], sizes[-1:])


def make_config(model: Settings, data: Settings, folder: str) -> ExperimentConfig:
    config = ExperimentConfig.get_from_yaml()
    config.lr, config.gamma, config.clip_grad_val, config.adam_eps = model["lr"], model["gamma"], 0.5, 1e-5
    config.share_policy_params = model["share_parameters"]
    config.prefer_continuous_actions = data["env_kwargs"]["continuous_actions"]
    config.max_n_frames = config.evaluation_interval = data["total_frames"]
    config.on_policy_n_envs_per_worker = data["num_envs"]
    config.on_policy_collected_frames_per_batch = data["num_envs"] * model["rollout_steps"]
    config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = model["update_epochs"], model["batch_size"]
    config.evaluation_episodes, config.render, config.loggers, config.save_folder = EPISODES, False, [], folder
    return config


def measure(settings: Settings) -> dict[str, float]:
    torch.set_num_threads(1)
    model, algorithm = settings["model"], MappoConfig.get_from_yaml()
    algorithm.lmbda, algorithm.entropy_coef = model["gae_lambda"], model["entropy_weight"]
    callback = AsOurs(model)
    with tempfile.TemporaryDirectory() as folder:
        Experiment(
            task=Task("SIMPLE_SPREAD", {"max_steps": STEPS}),
            algorithm_config=algorithm,
            model_config=make_network(model["actor"]["init_args"]),
            critic_model_config=make_network(model["critic"]["init_args"]),
            seed=settings["seed"],
            config=make_config(model, settings["data"], folder),
            callbacks=[callback],
        ).run()
    return {"return": callback.returns[settings["data"]["total_frames"]], "episodes": EPISODES}


if __name__ == "__main__":
    main(measure)
