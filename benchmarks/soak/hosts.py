"""Two test hosts on one machine: network namespaces joined by one cable, made and removed here.

    with two_hosts() as hosts:
        runs = [host.launch(["-m", "lightning_rl", "fit", ...], log=Path(f"host{host.rank}.log")) for host in hosts]

It needs root and iproute2. The hosts have no route to anything but each other.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "link0"
PORT = 29500


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass
class Host:
    """One namespace, and the processes that were started in it."""

    name: str
    rank: int
    processes: list[subprocess.Popen] = field(default_factory=list)

    def launch(
        self, words: Sequence[str], log: Path, torchrun: bool = True, disk: tuple[Path, Path] | None = None
    ) -> subprocess.Popen:
        """Run `python *words` as this host's one rank. The Trainer needs `num_nodes=2` and `devices=1`.

        Without `torchrun`, Lightning finds the other host by its own environment variables. With `disk`, this process
        sees the first folder at the second's path, so that the hosts share no files there.
        """
        variables = {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
        if torchrun:
            place = [f"--node_rank={self.rank}", f"--master_addr={ADDRESSES[0]}", f"--master_port={PORT}"]
            words = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1", *place, *words]
        else:
            variables |= {"NODE_RANK": str(self.rank), "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": str(PORT)}
        # `ip netns exec` gives the process mounts of its own, which end with it.
        mount = ["sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh", *map(str, disk)] if disk else []
        with log.open("w") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.name, *mount, sys.executable, *words],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.processes.append(process)
        return process

    def bytes_sent(self) -> int:
        """Return the bytes that this host has put on the cable, with all headers."""
        (link,) = json.loads(_ip("-n", self.name, "-json", "-statistics", "link", "show", INTERFACE))
        return link["stats64"]["tx"]["bytes"]

    def plug(self, connected: bool) -> None:
        """Connect or pull this host's cable. Pulling it before `kill` is a power cut: the other host hears nothing."""
        _ip("-n", self.name, "link", "set", INTERFACE, "up" if connected else "down")

    def kill(self) -> None:
        """End every process in this namespace at once. All of them descend from `launch`."""
        for pid in _ip("netns", "pids", self.name).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        while self.processes:
            self.processes.pop().wait()


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """Make the hosts. On leaving, their processes are killed and the namespaces removed."""
    if os.geteuid() != 0 or shutil.which("ip") is None:
        raise SystemExit("Making network namespaces needs root and the ip command of iproute2.")
    first, second = hosts = tuple(Host(f"lrl-{os.getpid()}-{rank}", rank) for rank in range(2))
    with ExitStack() as cleanup:
        for host in hosts:
            _ip("netns", "add", host.name)
            cleanup.callback(_ip, "netns", "delete", host.name)
            cleanup.callback(host.kill)
        _ip("-n", first.name, "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", second.name)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{ADDRESSES[host.rank]}/24", "dev", INTERFACE)
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.plug(True)
        yield first, second
