"""Dealing saved replays out again, to another number of envs or of ranks."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from lightning_rl.distributed import World
from lightning_rl.replay.buffer import Replay
from lightning_rl.state import State
from lightning_rl.tensors import flatten

# Rows are copied this many at a time, as a replay in files may be larger than memory.
CHUNK = 4096


class _Piece(NamedTuple):
    """Consecutive rows of one episode, from `begin` up to `end`. Those before `first` are only looked back at.

    The last row is the final observation.
    """

    begin: int
    first: int
    end: int


class _SavedRows:
    """The rows of all saved replays in one line, with each env's in the order in which they were collected.

    Attributes:
        sources: The replay that each row is in.
        rows: Its place there.
        ago: How many rows its env has stored since.
        arrays: The replay's marks, such as "starts" and "ages".
    """

    def __init__(self, states: Sequence[State]) -> None:
        rows = []
        sources = []
        ago = []
        for source, state in enumerate(states):
            envs = len(state["heads"])
            ring = state["size"] // envs
            for env, head in enumerate(state["heads"]):
                times = np.arange(max(0, head + 1 - ring), head + 1)
                rows.append(times % ring * envs + env)
                sources.append(np.full(len(times), source))
                ago.append(head - times)
        self.rows, self.sources, self.ago = map(np.concatenate, (rows, sources, ago))
        self.arrays = {
            name: np.concatenate(
                [x["arrays"][name].numpy()[self.rows[self.sources == n]] for n, x in enumerate(states)]
            )
            for name in states[0]["arrays"]
        }

    def episodes(self) -> list[_Piece]:
        """Return every episode that can be sampled, the newest last."""
        ends = np.flatnonzero((self.ago == 0) | (np.roll(self.arrays["ages"], -1) == 0)) + 1
        begins = np.concatenate([[0], ends])[:-1]
        counts = np.concatenate([[0], self.arrays["starts"].cumsum()])
        order = np.argsort(-self.ago[ends - 1], kind="stable")
        order = order[(counts[ends] > counts[begins])[order]]
        return [_Piece(x, x, end) for x, end in zip(begins[order].tolist(), ends[order].tolist(), strict=True)]


def deal(states: Sequence[State], replay: Replay, world: World) -> tuple[State, int]:
    """Share the episodes of saved replays among the ranks of `world`, each of which has an empty `replay`.

    Return this rank's state for `load_state_dict`, whose rows are already in their places, and the number of steps
    that found no room on any rank. Those are the oldest.
    """
    saved = _SavedRows(states)
    lanes = _share(saved, replay, world.size)
    starts = saved.arrays["starts"]
    dropped = int(starts.sum()) - sum(int(starts[x.first : x.end - 1].sum()) for lane in lanes for x in lane)
    own = lanes[world.rank :: world.size]
    heads = [sum(piece.end - piece.begin for piece in lane) - 1 for lane in own]
    filled = (max(heads) + 1) * replay.num_envs
    arrays = {name: np.zeros(filled, values.dtype) for name, values in saved.arrays.items()}
    rows = {key: values[:filled] for key, values in flatten(replay.storage).items() if key in states[0]["rows"]}
    for env, lane in enumerate(own):
        taken, marks = _line_up(saved, lane[::-1])
        places = np.arange(len(taken)) * replay.num_envs + env
        for name, values in marks.items():
            arrays[name][places] = values
        for source, state in enumerate(states):
            chosen = np.flatnonzero(saved.sources[taken] == source)
            for chunk in np.split(chosen, range(CHUNK, len(chosen), CHUNK)):
                for key, column in rows.items():
                    column[places[chunk]] = state["rows"][key][saved.rows[taken[chunk]]].to(column.device)
    dealt = {
        "rows": rows,
        "arrays": {name: torch.from_numpy(values) for name, values in arrays.items()},
        "heads": heads,
        "size": replay.size,
        "top_priority": max(state["top_priority"] for state in states),
        "unfetched": [],
    }
    return dealt, dropped


def _share(saved: _SavedRows, replay: Replay, ranks: int) -> list[list[_Piece]]:
    """Give each episode, from the newest on, to the env that has the fewest rows. Env `n` is of rank `n % ranks`.

    An episode is cut if it does not fit there, or if it would leave another rank with nothing.
    """
    waiting = saved.episodes()
    ring = replay.size // replay.num_envs
    least = replay.look_back + max(replay.window.length, 1) + 1
    longest = max(math.ceil(len(saved.rows) / ranks), least)
    lanes: list[list[_Piece]] = [[] for _ in range(replay.num_envs * ranks)]
    emptiest = [(0, number) for number in range(len(lanes))]
    while waiting and emptiest:
        used, number = heapq.heappop(emptiest)
        piece = waiting[-1]
        earliest = piece.end - min(ring - used, longest)
        if earliest <= piece.begin:
            waiting.pop()
        elif len(cuts := np.flatnonzero(saved.arrays["starts"][earliest + replay.look_back : piece.end])):
            cut = earliest + replay.look_back + int(cuts[0])
            waiting[-1] = piece._replace(end=cut + 1)
            if not saved.arrays["starts"][piece.begin : cut].any():
                waiting.pop()
            piece = _Piece(cut - replay.look_back, cut, piece.end)
        else:  # The env is full.
            continue
        lanes[number].append(piece)
        heapq.heappush(emptiest, (used + piece.end - piece.begin, number))
    return lanes


def _line_up(saved: _SavedRows, pieces: list[_Piece]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the saved rows of some pieces one after the other, and marks that make an episode of each piece."""
    begins, firsts, ends = np.array(pieces, np.int64).reshape(-1, 3).T
    lengths = ends - begins
    ages = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    taken = np.repeat(begins, lengths) + ages
    marks = {name: values[taken] for name, values in saved.arrays.items()}
    marks["ages"] = ages
    marks["acted"] &= taken < np.repeat(ends - 1, lengths)
    marks["starts"] &= marks["acted"] & (taken >= np.repeat(firsts, lengths))
    if "priorities" in marks:
        marks["priorities"] *= marks["starts"]
    return taken, marks
