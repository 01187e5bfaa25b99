"""Every form of a table's rows gives the same numbers, whether its columns are read at once or one by one."""

import numpy as np
import pandas as pd
import pytest

from lightning_rl.errors import UsageError
from lightning_rl.labelled import by_name

TABLE = pd.DataFrame({"note": ["x", "y", "z"], " on": [True, False, True], "b": [4, 5, 6], "a": [0.5, 1.5, 2.5]})
COLUMNS = ("a", "b", "on")
NUMBERS = [[0.5, 4, 1], [1.5, 5, 0], [2.5, 6, 1]]
MANY = {
    "frame": lambda table: table,
    "nullable": lambda table: table.convert_dtypes(),
    "objects": lambda table: table.astype(object),
    "columns": lambda table: table.to_dict("list"),
    "rows": lambda table: table.to_dict("records"),
    "records": lambda table: table.to_records(),
}
ONE = {
    "series": lambda table: table.iloc[1],
    "dict": lambda table: table.iloc[1].to_dict(),
    "record": lambda table: table.to_records()[1],
}


@pytest.mark.parametrize("form", MANY | ONE)
def test_each_form_gives_the_models_order_and_codes(form):
    given = (MANY | ONE)[form](TABLE)
    rows = slice(None) if form in MANY else 1
    assert np.array(by_name(given, COLUMNS, (3,))).tolist() == NUMBERS[rows]
    categories = {"note": ("z", "y.", "x"), "b": ("6", "5", "4")}
    codes = by_name(given, ("note", "a", "b"), (7,), categories)
    assert np.array(codes).tolist() == [[0, 0, 1, 0.5, 0, 0, 1], [0, 1, 0, 1.5, 0, 1, 0], [1, 0, 0, 2.5, 1, 0, 0]][rows]
    assert np.array_equal(by_name(codes, ("note", "a", "b"), (7,), categories), codes)


@pytest.mark.parametrize("second", [[3, 4], [3]])
def test_a_cell_may_hold_a_vector(second):
    row = {"b": second, "a": [1, 2]}
    expected = [1, 2, *second]
    assert by_name(row, ("a", "b"), (len(expected),)).tolist() == expected
    assert by_name(pd.DataFrame([row, row]), ("a", "b"), (len(expected),)).tolist() == [expected] * 2


@pytest.mark.parametrize("form", ["frame", "nullable", "series", "dict", "rows"])
def test_text_among_the_numbers_is_named(form):
    with pytest.raises(UsageError, match="'note' is empty or holds text"):
        by_name((MANY | ONE)[form](TABLE), ("a", "note"), (2,))
