"""A built graph does what its work does, in place, and the cache serves only the user's own graphs."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_rl.compile import cache, inductor

ROWS = 2**36  # Of a sparse file. No machine has the time to read such a column, or the memory to copy it.


@torch.library.custom_op("building::doubled", mutates_args=())
def doubled(values: torch.Tensor) -> torch.Tensor:
    return values * 2


doubled.register_fake(torch.empty_like)


def tensors(seed=0):
    """A replay's column, rows of it, a count, weights, and three views of one buffer that interleave."""
    generator = torch.Generator().manual_seed(seed)
    start, weights, buffer = (torch.randn(shape, generator=generator) for shape in ((20, 3), (3, 3), (2, 9)))
    with tempfile.TemporaryFile() as file:
        column = torch.from_numpy(np.memmap(file, np.float32, "w+", shape=(ROWS, 3)))
    column[:20] = start
    return [column, torch.tensor([4, 7]), torch.tensor(seed), weights, *buffer.split(3, 1)]


def work(column, rows, count, weights, new, replaced, stored):
    replaced.copy_(column[rows])
    column[rows] = new @ weights.T
    column[rows + 1] = replaced + torch.randn(2, 3)
    stored.copy_(column[rows] * torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]))
    rows.add_(2)
    count.add_(1)
    return [doubled(stored.T), count, weights[0]]


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    inputs = tensors()
    file = tmp_path_factory.mktemp("built") / "graph"
    inductor.for_cpu(inductor.trace(lambda: work(*inputs), inputs), inputs, file)
    return file.read_bytes()


def assert_does_the_work(graph, inputs, twins):
    torch.manual_seed(1)
    outputs = graph(inputs)
    torch.manual_seed(1)
    assert_close([*outputs, inputs[0][:20], *inputs[1:]], [*work(*twins), twins[0][:20], *twins[1:]])


@pytest.mark.slow
def test_two_copies_each_follow_their_own_list_and_then_a_new_one(contents):
    graphs = [inductor.load(contents), inductor.load(contents)]
    for seeds in ((0, 1), (2, 3)):
        lists = [(tensors(seed), tensors(seed)) for seed in seeds]
        for _ in range(3):
            for graph, (inputs, twins) in zip(graphs, lists, strict=True):
                assert_does_the_work(graph, inputs, twins)


@pytest.mark.slow
def test_a_graph_follows_a_tensor_into_shared_memory(contents):
    graph, inputs, twins = inductor.load(contents), tensors(), tensors()
    assert_does_the_work(graph, inputs, twins)
    for tensor in inputs[1:]:
        tensor.share_memory_()
    assert_does_the_work(graph, inputs, twins)


@pytest.mark.slow
def test_a_written_input_may_not_overlap_another(tmp_path):
    whole = torch.zeros(4)
    inputs = [whole, whole[1:3]]
    traced = inductor.trace(lambda: [inputs[1].add_(1).sum() + inputs[0]], inputs)
    with pytest.raises(RuntimeError, match="aliased inputs that are mutated"):
        inductor.for_cpu(traced, inputs, tmp_path / "graph")


@pytest.mark.slow
def test_old_values_are_read_before_they_are_overwritten(tmp_path):
    def overwrite(a, b, c, d, e, f, g, rows):
        b.copy_(a)
        a.add_(10)
        d.copy_(c)
        c[rows] = -1.0
        e[rows] = e[:2].clone()
        f[rows] = -1.0
        f.copy_(f.flip(0))
        g[rows] = -1.0
        g[1:] = g[:3] * 2
        return []

    def inputs():
        return [*(torch.arange(4.0).repeat_interleave(4).view(4, 4) for _ in range(7)), torch.tensor([1, 2])]

    examples, tensors = inputs(), inputs()
    inductor.for_cpu(inductor.trace(lambda: overwrite(*examples), examples), examples, tmp_path / "graph")(tensors)
    before = [0, 1, 2, 3]
    after = [[10, 11, 12, 13], before, [0, -1, -1, 3], before, [0, 0, 1, 3], [3, -1, -1, 0], [0, 0, -2, -2]]
    assert [tensor[:, 0].tolist() for tensor in tensors[:7]] == after


def test_an_interpreted_graph_does_the_work_on_other_tensors():
    inputs = tensors()
    assert_does_the_work(inductor.interpreted(lambda: work(*inputs), inputs), tensors(1), tensors(1))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "/"])
def test_a_compiler_that_is_absent_or_fails_is_none(compiler, monkeypatch):
    assert inductor.has_compiler()
    monkeypatch.setenv("CXX", compiler)
    assert not inductor.has_compiler()


def save(name, contents=b"code"):
    """Return "built" if the cache has no graph, and otherwise the one that it has."""
    return cache.saved_or_built(name, lambda file: file.write_bytes(contents) and "built")


@pytest.fixture
def _plain_files(monkeypatch):
    monkeypatch.setattr(cache, "load", bytes)


@pytest.mark.usefixtures("_plain_files")
def test_another_users_graph_is_not_opened_or_replaced(monkeypatch):
    assert [save("work"), save("work")] == ["built", b"code"]
    (file,) = cache.folder().glob("*/*.graph")
    assert [each.stat().st_mode & 0o077 for each in (file, file.parent, cache.folder())] == [0, 0, 0]
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="belongs to another user.*TORCHINDUCTOR_CACHE_DIR"):
        assert save("work", b"mine") == "built"
    assert file.read_bytes() == b"code"


@pytest.mark.usefixtures("_plain_files")
def test_a_graph_does_not_serve_the_work_whose_entry_it_is_moved_to():
    save("work")
    (file,) = cache.folder().glob("*/*.graph")
    save("other", b"other code")
    (other,) = set(cache.folder().glob("*/*.graph")) - {file}
    other.unlink()
    shutil.copy(file, other.parent)
    assert [cache.saved("work"), cache.saved("other")] == [b"code", None]


@pytest.mark.parametrize("fault", ["no folder", "full"])
def test_a_cache_that_cannot_be_written_costs_only_the_build(fault, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(cache, "_save", full)
    else:
        cache.folder().touch()
    with pytest.warns(UserWarning, match="Graphs cannot be saved"):
        assert save("work") == "built"


@pytest.mark.slow
def test_saving_and_opening_leave_nothing_in_the_temporary_folder_and_no_hold_on_the_file(contents, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    save("work", contents)
    graph = cache.saved("work")
    next(cache.folder().glob("*/*.graph")).write_bytes(b"")
    assert_does_the_work(graph, tensors(), tensors())
    assert not list(Path("temporary").iterdir())
