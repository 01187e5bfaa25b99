"""The W&B and MLflow configs of docs/coming-from.md, as they stand there, in sweeps of two jobs."""

import json
import re
import socket
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

import lightning_rl as lrl
from tests.sweeps.dial import TINY, worth

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text()
CURVE = {frames: worth(1) for frames in (8, 16, 24, 32)}


@pytest.fixture(autouse=True)
def _no_host(monkeypatch, tmp_path):
    """Whatever a tracker sends would go to this socket, which must get no call."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path / "home"))
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def sweep_with(logger):
    (config,) = [text for text in re.findall(r"```yaml\n(.*?)```", PAGE, re.S) if logger in text]
    Path("tracking.yaml").write_text(config)
    report = lrl.sweep(TINY, "tracking.yaml", {"data.env_kwargs.level": 1}, seeds=[1, 2], jobs=2)
    assert [run.get("error") or run["score"] for run in report["groups"][0]["runs"]] == [worth(1)] * 2
    assert report["picture"] and Path("out/seed_1/checkpoints/last.ckpt").is_file()


def wandb_records(path):
    """Read a LevelDB log: blocks of 32 KiB, in which a record's parts each have a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 2**15) < 7:
            place += room
        length, kind = struct.unpack_from("<4xHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_wandb_gets_each_run_s_metrics_against_frames_and_its_settings():
    def values(items):
        return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}

    sweep_with("WandbLogger")
    seeds = []
    for path in Path("wandb").glob("offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        rows = [values(record.history.item) for record in records]
        assert {row["trainer/global_step"]: row["eval/return"] for row in rows if "eval/return" in row} == CURVE
        config = values(item for record in records for item in record.config.update)
        assert config["rollout_steps"] == 4 and any(record.HasField("exit") for record in records)
        seeds.append(config["seed"])
    assert sorted(seeds) == [1, 2]


def test_mlflow_gets_each_run_s_metrics_against_frames_and_its_settings():
    sweep_with("MLFlowLogger")
    with closing(sqlite3.connect("mlflow.db")) as database:
        runs = database.execute("select run_uuid, status from runs").fetchall()
        seeds = []
        for run, status in runs:
            curve = database.execute(
                "select step, value from metrics where key = 'eval/return' and run_uuid = ?", [run]
            )
            config = dict(database.execute("select key, value from params where run_uuid = ?", [run]))
            assert dict(curve) == CURVE and config["rollout_steps"] == "4" and status == "FINISHED"
            seeds.append(config["seed"])
    assert sorted(seeds) == ["1", "2"]
