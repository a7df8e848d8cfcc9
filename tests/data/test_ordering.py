"""The forms that an NPU gets give what the usual ones do."""

import pytest
import torch

from sieveops._data import ordering


@pytest.fixture(params=[True, False], autouse=True)
def searches_fast(request, monkeypatch):
    monkeypatch.setattr(ordering, "searches_fast", lambda device: request.param)
    monkeypatch.setattr(ordering, "_MOST_PAIRS", 8)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def test_count_not_above():
    assert ordering.count_not_above(ints([1, 1, 4]), ints(range(6))).tolist() == [0, 2, 2, 2, 3, 3]
    assert ordering.count_not_above(ints([1]), ints([])).tolist() == []


def test_largest_by_group():
    assert ordering.largest_by_group(ints([3, 9, 4, 2]), torch.tensor([0, 0, 3, 3]), 5).tolist() == [9, 0, 0, 4, 0]


def test_marked_columns():
    columns, present = ordering.marked_columns(torch.tensor([[False, True, True], [False] * 3]), 4)
    assert columns.where(present, -1).tolist() == [[1, 2, -1, -1], [-1] * 4]
    assert columns.min() >= 0 and columns.max() < 3


def test_ascending_order_tells_all_of_int32_apart():
    ascending = [-(2**31), 0, 1, 2**24, 2**24 + 1, 2**30 - 1, 2**30, 2**30 + 1, 2**31 - 2, 2**31 - 1]
    positions = ints([ascending[::-1]])
    assert positions.gather(1, ordering.ascending_order(positions)).tolist() == [ascending]
