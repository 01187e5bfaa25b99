"""A federation on two hosts with no shared files: the bytes on their link, a host's death, and the resume.

    sudo python -m benchmarks.soak.federated_hosts

One run goes through. Another loses its second host twice, to `kill -9` and to a power cut, and must end the same.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.soak.hosts import Host, two_hosts

RESULT = Path(__file__).parent / "results" / "federated_hosts.json"
TIMEOUT, PATIENCE = 15, 300
SETTINGS = {
    "config": "federated/pendulum",
    "model.algorithm.prefill_frames": 200,
    "model.algorithm.compile": "false",
    "model.algorithm.updates_per_frame": 0.25,
    "model.merge_interval": 5,
    "model.save_interval": 1,
    "model.timeout": TIMEOUT,
    "data.total_frames": 1000,
    "data.frames_per_epoch": 500,
    "data.eval_episodes": 2,
    "data.seed": 1,
    "trainer.accelerator": "cpu",
    "trainer.num_nodes": 2,
    "trainer.devices": 1,
    "trainer.enable_progress_bar": "false",
}
LAST = "checkpoints/last.ckpt"


class Run:
    """One run, whose folder lies on a separate disk for each host."""

    def __init__(self, hosts: tuple[Host, Host], root: Path) -> None:
        self.hosts, self.root, self.folder = hosts, root, root / "run"
        self.disks = [root / f"disk{host.rank}" for host in hosts]
        for folder in (self.folder, *self.disks):
            folder.mkdir(parents=True)

    def start(self) -> None:
        """Start both hosts, from the checkpoint if there is one."""
        flags = [f"--{key}={value}" for key, value in (SETTINGS | {"trainer.default_root_dir": self.folder}).items()]
        if self.merges():
            shutil.copy(self.disks[0] / LAST, self.disks[1] / LAST)
            flags = [f"--ckpt_path={self.folder / LAST}"]
        self.processes = [
            host.launch(
                ["-m", "lightning_rl", "fit", *flags], self.root / f"{host.rank}.log", False, (disk, self.folder)
            )
            for host, disk in zip(self.hosts, self.disks, strict=True)
        ]

    def merges(self) -> int:
        """Return the merges that last.ckpt has seen."""
        return torch.load(self.disks[0] / LAST)["global_step"] if (self.disks[0] / LAST).exists() else 0

    def log(self, rank: int) -> str:
        return (self.root / f"{rank}.log").read_text().replace(str(self.folder), "RUN")

    def finish(self) -> None:
        if any(process.wait(PATIENCE) for process in self.processes):
            raise SystemExit(f"The run failed:\n{self.log(0)}\n{self.log(1)}")

    def lose_second_host(self, after_merges: int, power_cut: bool) -> dict:
        """End the second host, and report what the first does."""
        deadline = time.monotonic() + PATIENCE
        while self.merges() < after_merges:
            if time.monotonic() > deadline or any(process.poll() is not None for process in self.processes):
                raise SystemExit(f"The run did not reach merge {after_merges}:\n{self.log(0)}\n{self.log(1)}")
            time.sleep(0.2)
        self.hosts[1].plug(not power_cut)
        died, saved = time.monotonic(), self.merges()
        self.hosts[1].kill()
        status = self.processes[0].wait(PATIENCE)
        seconds = time.monotonic() - died
        self.hosts[1].plug(True)
        return {
            "merges_saved_at_death": saved,
            "resumes_from_merge": self.merges(),
            "seconds_to_exit": round(seconds, 1),
            "status": status,
            "last_line": self.log(0).splitlines()[-1],
            "traceback": "Traceback" in self.log(0),
        }

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the server's weights and every client's."""
        files = [self.disks[0] / LAST, *(file for disk in self.disks for file in disk.glob("*/clients/*.ckpt"))]
        return {f"{file.stem}.{name}": x for file in files for name, x in torch.load(file)["state_dict"].items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, two_hosts() as hosts:
        whole = Run(hosts, Path(folder) / "whole")
        whole.start()
        whole.finish()
        sent, weights = [host.bytes_sent() for host in hosts], whole.weights()
        size = sum(
            x.nbytes for name, x in weights.items() if name.startswith(("last.actors", "last.critics")) and x.ndim
        )
        result = {
            "settings": SETTINGS,
            "parameter_bytes": size,
            "merges": whole.merges(),
            "bytes_sent": sent,
            "sent_over_parameters_times_merges": [round(each / size / whole.merges(), 3) for each in sent],
            "clients_on_disk": [sorted(x.stem for x in disk.glob("*/clients/*.ckpt")) for disk in whole.disks],
        }
        broken = Run(hosts, Path(folder) / "broken")
        for name, merges in (("kill", 12), ("power_cut", 26)):
            broken.start()
            result[name] = broken.lose_second_host(merges, power_cut=name == "power_cut")
        broken.start()
        broken.finish()
        ended = broken.weights()
        result["same_weights_after_resuming"] = all(torch.equal(ended[name], x) for name, x in weights.items())
    RESULT.write_text(json.dumps(result, indent=1) + "\n")
    print(RESULT.read_text())


if __name__ == "__main__":
    main()
