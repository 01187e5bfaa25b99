"""What one call for a whole frame, or for several of PPO's updates, would save over a call for each graph.

    python -m benchmarks.speed.joined

After a few epochs of a workload, the work of its graphs is traced again as one graph. Both are then called on their
own, with no env and none of the loop's Python.
"""

import math
import time
from collections.abc import Callable

import lightning as L
import torch

import lightning_rl as lrl
from benchmarks.peers.timing import Stopwatch
from benchmarks.speed import rounds
from benchmarks.speed.rounds import Sides, repeat
from benchmarks.speed.settings import JOINED, WORKLOADS
from benchmarks.speed.tables import joined_table
from benchmarks.speed.training import train
from lightning_rl.compile import graph
from lightning_rl.compile.graph import CheckedGraph

CALLS = 3000
# The class whose work each part's graph does.
OWNERS = {"storing": "CompiledStoring", "updating": "_Graphs", "acting": "CompiledActing"}


class Joining(L.Callback):
    """Stops the run at the end of its second epoch, and keeps the graphs of some parts and their joined graph."""

    def __init__(self, parts: tuple[str, ...]) -> None:
        self.parts = parts

    def on_train_epoch_end(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        if trainer.current_epoch == 1:
            by_owner = {each._work.__qualname__.partition(".")[0]: each for each in set(graph._GRAPHS) - self.earlier}
            self.apart = [by_owner[OWNERS[part]] for part in self.parts]
            self.joined = CheckedGraph(self._work, [])
            trainer.should_stop = True

    def on_train_start(self, trainer: L.Trainer, model: lrl.Algorithm) -> None:
        self.earlier = set(graph._GRAPHS)

    def _work(self, _: list[torch.Tensor]) -> list[torch.Tensor]:
        for each in self.apart:
            each._work_in_place()
        return []


def seconds_of(graphs: list[CheckedGraph]) -> Callable[[], dict[str, float]]:
    def lap() -> dict[str, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(CALLS):
            for each in graphs:
                each._graph(each._state)
        return {"seconds": (time.perf_counter() - wall) / CALLS, "cpu_seconds": (time.process_time() - cpu) / CALLS}

    return lap


def sides_of(name: str) -> Sides:
    joining = Joining(JOINED[name][1])
    settings = WORKLOADS[name] | {"compile": True, "frames_per_epoch": 4096}
    train(settings, Stopwatch(0, math.inf), callbacks=[joining])
    return {"apart": repeat(seconds_of(joining.apart)), "joined": repeat(seconds_of([joining.joined]))}


def main() -> None:
    args = rounds.make_parser(description=__doc__, rows=JOINED, results="joined").parse_args()
    torch.set_num_threads(1)
    print(joined_table(rounds.measure(args, JOINED, sides_of)))


if __name__ == "__main__":
    main()
