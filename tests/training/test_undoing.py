"""Work that is recorded or traced leaves the tensors as they were, and saves no more than it overwrites."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from lightning_rl.compile.fingerprint import fingerprint
from lightning_rl.compile.undoing import undone

ROWS = torch.tensor([3, 1, 3])


def move_the_index(column):
    rows = ROWS.clone()
    column[rows] = -1.0
    rows.zero_()


BY_ROWS = {
    "assignment": lambda column: column.__setitem__(ROWS, -1.0),
    "second axis": lambda column: column[:4].__setitem__((slice(None), ROWS[1:2]), -1.0),
    "accumulate": lambda column: column.index_put_((ROWS,), torch.ones(2), accumulate=True),
    "index_copy": lambda column: column.index_copy_(0, ROWS[:2], column[:2] - 9),
    "index_add": lambda column: column.index_add_(0, ROWS.int(), torch.ones(3, 2)),
    "scatter": lambda column: column.view(-1).scatter_reduce_(0, ROWS, torch.full((3,), 99.0), "amax"),
    "view": lambda column: column[2].sub_(9),
    "moved index": move_the_index,
    "overlapping": lambda column: (column[:2].add_(1), column[1:3].mul_(3), column[:2].add_(1)),
}
WHOLE = {
    "data": lambda column: column.data.mul_(2),
    "mask": lambda column: column.__setitem__(column > 3, 0.0),
    "out": lambda column: torch.add(column, 1, out=column),
    "foreach": lambda column: torch._foreach_add_(list(column), 1),
    "shape": lambda column: column.t_().add_(1),
    "batch norm": lambda column: torch.nn.functional.batch_norm(torch.randn(5, 2), *column[:2], training=True),
}


def eagerly(work, column):
    with undone():
        work(column)


def recorded(work, column):
    fingerprint(lambda: [work(column)][:0], [])


def traced(work, column):
    with undone():
        return make_fx(lambda column: [work(column)][:0])(column)


@pytest.mark.parametrize("run", [eagerly, recorded, traced])
@pytest.mark.parametrize("name", BY_ROWS | WHOLE)
def test_a_write_is_undone(name, run):
    work = (BY_ROWS | WHOLE)[name]
    column, written, before = (torch.arange(8.0).view(4, 2) for _ in range(3))
    work(written)
    run(work, column)
    assert torch.equal(column, before) and not torch.equal(written, before)


@pytest.mark.parametrize("run", [recorded, traced])
@pytest.mark.parametrize("name", BY_ROWS)
def test_only_the_rows_that_are_written_are_saved(name, run):
    column = torch.empty(1_000_000, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        run(BY_ROWS[name], column)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000


def test_the_saving_is_no_part_of_a_trace():
    work = BY_ROWS["overlapping"]
    column = torch.zeros(4, 2)
    assert traced(work, column).code == make_fx(lambda column: [work(column)][:0])(column).code


def test_what_the_work_makes_keeps_its_values():
    with undone():
        made = [torch.zeros(2), torch.tensor([0.0, 0.0])]
        for tensor in made:
            tensor[1] = 5
    assert [tensor.tolist() for tensor in made] == [[0, 5], [0, 5]]


def test_an_update_that_fails_in_the_end_is_undone_with_its_draws():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    generator = torch.Generator()

    def update():
        network(torch.randn(4, 2, generator=generator)).pow(3).sum().backward()
        optimizer.step()

    def state():
        moments = optimizer.state_dict()["state"]
        gradients = [weights.grad for weights in network.parameters()]
        return torch.utils._pytree.tree_map(
            torch.clone, [network.state_dict(), moments, gradients, generator.get_state()]
        )

    update()
    before = state()
    with pytest.raises(KeyError), undone():
        update()
        raise KeyError
    assert_close(state(), before, atol=0, rtol=0)


def test_a_first_run_that_sets_up_a_changing_tensor_is_told_from_one_that_fills_a_cache():
    def sets_up(first, later):
        kept = {"old": torch.zeros(2)}
        runs = [fingerprint(lambda work=work: [work(kept)][:0], []) for work in (first, later)]
        return runs[0].sets_up(runs[1])

    def make(kept):
        kept["new"] = torch.ones(2).mul_(2)

    assert not sets_up(make, lambda kept: kept["new"] + 1)
    assert not sets_up(lambda kept: kept["old"].add_(1), lambda kept: kept["old"].mul_(2))
    assert sets_up(make, lambda kept: kept["new"].add_(1))
    assert sets_up(lambda kept: kept["old"].add_(1), lambda kept: kept["old"] + 1)
