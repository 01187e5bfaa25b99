"""Train PPO and DDPG with torchrun on two hosts in network namespaces, and compare the hosts' weights.

    python -m benchmarks.soak.two_hosts

It needs root and iproute2, and writes benchmarks/soak/results/two_hosts.json.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

RESULT = Path(__file__).parent / "results/two_hosts.json"


def digest(tensors) -> str:
    return hashlib.sha256(b"".join(values.numpy().tobytes() for values in tensors)).hexdigest()[:16]


def train(folder: Path) -> None:
    """Run one host's rank, and write what it ends with."""
    import lightning as L

    import lightning_rl as lrl

    report = {}
    for model, env, frames in ((lrl.PPO(update_epochs=4), "CartPole-v1", 8192), (lrl.DDPG(), "Pendulum-v1", 800)):
        name = type(model).__name__
        data = lrl.RolloutDataModule(env, total_frames=frames, frames_per_epoch=frames // 2, eval_episodes=2, seed=0)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = L.Trainer(num_nodes=2, devices=1, default_root_dir=folder / name, **quiet)
        trainer.fit(model, data)
        report[name] = {
            "frames": model.frames,
            "updates": model.updates,
            "weights": digest(model.state_dict().values()),
            "saved_weights": digest(lrl.load_model(folder / name / "checkpoints/last.ckpt").state_dict().values()),
            "last_observations": digest(data.stream.collector.state_dict()["envs"]["seen"].values()),
        }
    (folder / f"rank{trainer.global_rank}.json").write_text(json.dumps(report))


def main() -> int:
    from benchmarks.soak.hosts import two_hosts

    with tempfile.TemporaryDirectory() as name, two_hosts() as hosts:
        folder = Path(name)
        runs = [host.launch([__file__, name], folder / f"host{host.rank}.log") for host in hosts]
        if any(run.wait() for run in runs):
            sys.exit("\n".join(log.read_text() for log in folder.glob("*.log")))
        first, second = (json.loads((folder / f"rank{host.rank}.json").read_text()) for host in hosts)
        sent = [host.bytes_sent() for host in hosts]
    passed = all(
        first[name]["weights"] == second[name]["weights"] == first[name]["saved_weights"]
        and first[name]["last_observations"] != second[name]["last_observations"]
        for name in first
    )
    RESULT.write_text(json.dumps({"passed": passed, "bytes_sent": sent, "hosts": [first, second]}, indent=1) + "\n")
    print(RESULT.read_text())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(train(Path(sys.argv[1])) if sys.argv[1:] else main())
