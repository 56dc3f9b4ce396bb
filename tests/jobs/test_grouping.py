from types import SimpleNamespace

import pytest

from jobs import grouping
from jobs.grouping import Grouping


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(grouping, "time", clock)
    return clock


def released(clock, *counts):
    """Over less than a second."""
    queue = Grouping()
    for count in counts:
        clock.seconds += 0.9 / len(counts)
        queue.note_released(count)
    return queue


@pytest.mark.parametrize(
    ("counts", "slots", "size"),
    [
        pytest.param([512], 256, 1, id="filling an empty window"),
        pytest.param([512, *[1] * 40], 256, 1, id="a slow fleet"),
        pytest.param([512, *[50] * 10], 256, 10, id="a fast fleet"),
        pytest.param([512] * 20, 256, 32, id="the fastest"),
        pytest.param([32] * 200, 16, 2, id="fast with few slots"),
    ],
)
def test_a_group_is_what_the_fleet_gets_through_in_a_moment(clock, counts, slots, size):
    queue = released(clock, *counts)
    assert queue.size(slots) == size
    assert (queue.rest(slots) > 0) == (size > 1)


def test_lines_go_singly_again_once_the_pace_drops(clock):
    queue = released(clock, *[512] * 20)
    clock.seconds += 1.1
    assert (queue.size(256), queue.rest(256)) == (1, 0)
