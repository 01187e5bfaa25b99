"""A federation of pendulums that trains in a fraction of a second."""

import lightning_rl as lrl
from tests.toys import trainer

SHARED = {"total_frames": 40, "frames_per_epoch": 20, "seed": 0, "max_episode_steps": 7, "eval_episodes": 2}


def algorithm(cls=lrl.DDPG, **kwargs):
    """Makes 12 updates in 40 frames, two for each rollout."""
    networks = {"critic": lrl.MLP((8,))} | ({} if cls is lrl.DQN else {"actor": lrl.MLP((8,))})
    small = {"batch_size": 8, "prefill_frames": 16, "updates_per_frame": 0.5, "rollout_steps": 4, "replay_size": 200}
    return cls(**networks | small | kwargs)


def pendulums(gravities=(8, 12), **kwargs):
    return lrl.FederatedDataModule("Pendulum-v1", [{"g": g} for g in gravities], **SHARED | kwargs)


def fit(model=None, data=None, ckpt_path=None, **trainer_kwargs):
    """Train, by default with rounds of 3 updates, which end within a rollout's batches."""
    model = model or lrl.Federated(algorithm(), merge_interval=3)
    trainer(**trainer_kwargs).fit(model, data or pendulums(), ckpt_path=ckpt_path)
    return model


def client_models(model):
    return [client.model for client in model.clients.values()]
