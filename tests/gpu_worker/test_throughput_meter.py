import pytest

from gpu_worker.runtime.throughput_meter import ThroughputMeter
from jobs.model.job import Tier


def test_the_rate_is_in_estimated_tokens_and_idle_time_does_not_lower_it():
    meter = ThroughputMeter()
    meter.note_step(0.1, {Tier.LOW: 50})
    assert meter.throughput is None
    meter.note_finished(estimated=200, used=100)
    for _ in range(1000):
        meter.note_step(0.1, {Tier.LOW: 40, Tier.HIGH: 10})
        meter.note_idle(0.1)
    assert meter.throughput.while_busy == pytest.approx(1000)
    assert meter.throughput.recent == pytest.approx([100, 0, 0, 400], rel=0.01)
