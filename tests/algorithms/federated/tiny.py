"""A federation of pendulums that trains in a fraction of a second."""

import lightning as L
from torch.nn.utils import parameters_to_vector

import lightning_rl as lrl
from tests.toys import trainer

LAST = "run/checkpoints/last.ckpt"
SHARED = {"total_frames": 40, "frames_per_epoch": 20, "seed": 0, "max_episode_steps": 7, "eval_episodes": 2}


def algorithm(cls=lrl.DDPG, **kwargs):
    """Makes 12 updates in 40 frames, two for each rollout."""
    networks = {"critic": lrl.MLP((8,))} | ({} if cls is lrl.DQN else {"actor": lrl.MLP((8,))})
    small = {"batch_size": 8, "prefill_frames": 16, "updates_per_frame": 0.5, "rollout_steps": 4, "replay_size": 200}
    return cls(**networks | small | kwargs)


def ppo(**kwargs):
    """Makes 20 updates in 40 frames, four for each rollout."""
    small = {"rollout_steps": 8, "batch_size": 4, "update_epochs": 2}
    return lrl.PPO(lrl.MLP((8,)), lrl.MLP((8,)), **small | kwargs)


def pendulums(gravities=(8, 12), **kwargs):
    return lrl.FederatedDataModule("Pendulum-v1", [{"g": g} for g in gravities], **SHARED | kwargs)


def fit(model=None, data=None, ckpt_path=None, **trainer_kwargs):
    """Train, by default with rounds of 3 updates, which end within a rollout's batches."""
    model = model or lrl.Federated(algorithm(), merge_interval=3)
    trainer(**trainer_kwargs).fit(model, data or pendulums(), ckpt_path=ckpt_path)
    return model


def client_models(model):
    return [client.model for client in model.clients.values()]


def vector(*modules):
    return parameters_to_vector([weights for module in modules for weights in module.parameters()]).detach()


class BeforeMerge(L.Callback):
    def __init__(self, number, action):
        self.number, self.action = number, action

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step + 1 == self.number:
            self.action()


def crash():
    raise ConnectionError
