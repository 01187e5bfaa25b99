"""BenchMARL's MAPPO with GRUs, on an mpe2 env with continuous actions."""

import importlib
import tempfile
from typing import Any

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import GruConfig
from timing import Settings, Turns, main
from torchrl.envs import PettingZooWrapper


class Task(PettingZooClass):
    """BenchMARL's own task looks for the env inside PettingZoo, which does not hold it. This one wraps mpe2's."""

    def __init__(self, settings: Settings) -> None:
        super().__init__("SIMPLE_SPREAD", settings["env_kwargs"])
        self.module = settings["env"]

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any) -> Any:
        def make() -> PettingZooWrapper:
            env = importlib.import_module(self.module).parallel_env(**self.config)
            return PettingZooWrapper(env, return_state=True, categorical_actions=True, seed=seed, device=device)

        return make


class Marks(Callback):
    def __init__(self, turns: Turns) -> None:
        super().__init__()
        self.turns = turns

    def on_train_end(self, training_td: Any, group: str) -> None:
        self.turns.mark(self.experiment.total_frames)


def make_config(settings: Settings, folder: str) -> ExperimentConfig:
    config = ExperimentConfig.get_from_yaml()
    config.lr, config.gamma, config.clip_grad_val = settings["lr"], settings["gamma"], settings["max_grad_norm"]
    config.max_n_frames = settings["total_frames"]
    config.on_policy_n_envs_per_worker = settings["num_envs"]
    config.on_policy_collected_frames_per_batch = settings["num_envs"] * settings["rollout_steps"]
    config.on_policy_n_minibatch_iters = settings["update_epochs"]
    config.on_policy_minibatch_size = settings["batch_size"]
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.save_folder = [], folder
    return config


def measure(settings: Settings) -> None:
    torch.set_num_threads(1)
    algorithm = MappoConfig.get_from_yaml()
    algorithm.clip_epsilon, algorithm.lmbda = settings["clip_range"], settings["gae_lambda"]
    network = GruConfig.get_from_yaml()
    network.hidden_size, network.mlp_num_cells = settings["recurrent_size"], settings["hidden_sizes"]
    network.mlp_activation_class = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[settings["activation"]]
    with tempfile.TemporaryDirectory() as folder:
        experiment = Experiment(
            task=Task(settings),
            algorithm_config=algorithm,
            model_config=network,
            seed=settings["seed"],
            config=make_config(settings, folder),
            callbacks=[Marks(Turns(settings))],
        )
        experiment.run()


if __name__ == "__main__":
    main(measure)
