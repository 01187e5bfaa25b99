import itertools

import pytest
import yaml
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


@pytest.fixture
def write_events():
    """Write `{tag: {step: value}}` to a new event file. Later files have later times, and names that sort earlier."""
    clock = itertools.count(1)

    def write(folder, scalars):
        now = next(clock)
        folder.mkdir(parents=True, exist_ok=True)
        file = folder / f"events.out.tfevents.{1000 - now}.host"
        with file.open("wb") as stream:
            writer = RecordWriter(stream)
            writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for tag, points in scalars.items():
                for step, value in points.items():
                    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                    writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
        return file

    return write


@pytest.fixture
def write_run(tmp_path, write_events):
    def write(name, scalars=None, *, seed=0, model="PPO", data="RolloutDataModule", env="Pendulum-v1", **arguments):
        folder = tmp_path / name
        folder.mkdir(parents=True, exist_ok=True)
        config = {
            "seed_everything": seed,
            "ckpt_path": arguments.pop("ckpt_path", None),
            "trainer": {"default_root_dir": str(folder), **arguments.pop("trainer", {})},
            "model": {"class_path": f"lightning_rl.{model}", "init_args": {"lr": 0.001, **arguments}},
            "data": {"class_path": f"lightning_rl.{data}", "init_args": {"env": env, "seed": seed}},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        write_events(folder, {"eval/return": {10: 1.0, 20: 2.0}} if scalars is None else scalars)
        return folder

    return write
