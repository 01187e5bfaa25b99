import multiprocessing
import os
import signal

import lightning as L
import pytest
import torch

import lightning_rl as lrl
from tests.toys import Aim, trainer

pytestmark = pytest.mark.slow


class Breaks(Aim):
    def __init__(self, flag="never"):
        super().__init__(length=5)
        self.flag = flag

    def step(self, action):
        if os.path.exists(self.flag):  # noqa: PTH110
            raise ValueError("the simulator broke")
        return super().step(action)


def make(total_frames, workers, **env_kwargs):
    model = lrl.DDPG(lrl.GRU(8), lrl.MLP([8]), noise_std=0, prefill_frames=0, rollout_steps=5, updates_per_frame=0.1)
    options = {
        "num_workers": workers,
        "eval_episodes": 1,
        "frames_per_epoch": 10**6,
        "eval_env_kwargs": {"flag": "never"},
    }
    return model, lrl.RolloutDataModule(Breaks, total_frames=total_frames, seed=0, env_kwargs=env_kwargs, **options)


def test_actors_refresh_their_weights_and_one_that_fails_ends_the_run_with_a_checkpoint(tmp_path):
    class Meddle(L.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            if model.updates != 3:
                return
            source = trainer.datamodule.stream.collector
            before = source.collect()
            assert before["action"].ne(0).any(-1).any(1).all() and before["actor_state"].ne(0).any()
            assert not torch.equal(before["observation"][0], before["observation"][1])
            assert {episode.length for episode in source.take_episodes()} == {5}
            for weights in model.actors.parameters():
                weights.data.zero_()
            source.collect()  # Refreshes, and returns what was under way.
            assert source.collect()["action"].eq(0).all()
            (tmp_path / "flag").touch()

    model, data = make(10**6, workers=2, flag=str(tmp_path / "flag"))
    with pytest.raises(lrl.RunError, match=r"Actor process \d died: ValueError: the simulator broke"):
        trainer(default_root_dir=tmp_path / "run", callbacks=[Meddle()]).fit(model, data)
    assert lrl.load_model(tmp_path / "run/checkpoints/last.ckpt").updates == model.updates >= 3
    assert not multiprocessing.active_children()


def test_a_killed_actor_ends_the_run():
    class Kill(L.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            if model.updates == 2:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    with pytest.raises(lrl.RunError, match="Actor process 0 died"):
        trainer(callbacks=[Kill()]).fit(*make(10**6, workers=1))
    assert not multiprocessing.active_children()


def test_on_policy_algorithms_refuse_actor_processes():
    with pytest.raises(lrl.UsageError, match="stepping='subprocess'"):
        trainer().fit(lrl.PPO(), lrl.RolloutDataModule(Aim, total_frames=100, num_workers=2))
