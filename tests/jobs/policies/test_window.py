import pytest

from jobs.policies.window import DispatchRate, Window


@pytest.mark.parametrize(
    ("slots", "rate", "size", "group"),
    [
        pytest.param(1, 0, 2, 1, id="one slot"),
        pytest.param(256, 40, 64, 1, id="a slow fleet"),
        pytest.param(256, 500, 250, 10, id="a fast fleet"),
        pytest.param(256, 10_000, 512, 32, id="the fastest"),
        pytest.param(16, 6_000, 32, 2, id="fast with few slots"),
    ],
)
def test_the_window_and_its_groups_grow_with_the_dispatch_rate(slots, rate, size, group):
    window = Window(slots, rate)
    assert (window.size, window.group, window.pause_seconds > 0) == (size, group, group > 1)


def test_the_dispatch_rate_covers_the_last_second_without_the_first_fill():
    rate = DispatchRate()
    for now, count in ((0.0, 512), (0.3, 5), (0.6, 7)):
        rate.record(now, count)
    assert [rate.at(0.9), rate.at(2.0)] == [12, 0]
