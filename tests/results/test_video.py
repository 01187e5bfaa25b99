import io
import json

import imageio.v3 as imageio
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_rl as lrl
from lightning_rl.cli import main
from tests.toys import same_weights, score


@pytest.fixture(autouse=True)
def _no_screen(monkeypatch):
    monkeypatch.setattr("lightning_rl.envs.rendering.has_screen", lambda: False)
    monkeypatch.setenv("MUJOCO_GL", "egl")


@pytest.mark.parametrize(("env", "name"), [("Pendulum-v1", "out.mp4"), ("mpe2/simple_spread_v4", "out.gif")])
def test_a_video_has_a_moving_picture_for_each_step(env, name, capsys):
    assert main(["evaluate", "--random", "--env", env, "--max_episode_steps", "6", "--video", name, "--json"]) == 0
    pictures = imageio.imread(name)
    assert len(pictures) == json.loads(capsys.readouterr().out)["length"] == 6
    assert (pictures[0] != pictures[-1]).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "tests.toys:Aim", "--video", "out.gif"], "takes no render_mode"),
        (["--env", "CartPole-v1", "--video", "out.avi"], "must end in .mp4 or .gif"),
        (["--env", "CartPole-v1", "--render"], "no screen to render on. Use --video"),
    ],
)
def test_what_cannot_render_says_so_at_the_start(flags, message, capsys, tmp_path):
    assert main(["evaluate", "--random", *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("out.*"))


def test_videos_reach_tensorboard_and_leave_training_alone(tmp_path):
    models = [lrl.PPO(rollout_steps=8, update_epochs=1) for _ in range(2)]
    for model, callbacks in zip(models, ([lrl.LogVideos(every_n_epochs=2)], []), strict=True):
        options = {"default_root_dir": tmp_path / "run", "callbacks": callbacks}
        score(model, "Pendulum-v1", 192, options, max_episode_steps=4, frames_per_epoch=64, eval_episodes=1)
    videos = EventAccumulator(str(tmp_path / "run")).Reload().Images("eval/video")
    assert [video.step for video in videos] == [128, 192]
    assert Image.open(io.BytesIO(videos[0].encoded_image_string)).n_frames == 4
    assert same_weights(*models)
