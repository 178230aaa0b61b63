"""Few calls are charged, and each kind of call must still get its share of the time."""

import random

import pytest

from mapdoctor.injob.probe.time_sampler import TimeSampler

pytestmark = pytest.mark.core


@pytest.mark.parametrize("costs", [(1e-4, 3e-4), (0.04, 0.06), (1e-3, 0.2)])
def test_calls_that_take_turns_get_their_shares(costs):
    sampler, jitter, charged = TimeSampler(), random.Random(0), [0.0, 0.0]
    for _ in range(20_000):
        for kind, seconds in enumerate(costs):
            charged[kind] += sampler.add(seconds * jitter.uniform(0.9, 1.1))
    whole = 20_000 * sum(costs)
    assert charged == pytest.approx([20_000 * each for each in costs], abs=0.07 * whole)
    assert sum(charged) == pytest.approx(whole, rel=0.01)


def test_few_quick_calls_are_charged():
    sampler = TimeSampler()
    assert sum(sampler.add(1e-4) > 0 for _ in range(20_000)) < 200


def test_a_slow_call_among_quick_ones_is_charged_in_full():
    sampler = TimeSampler()
    for _ in range(1000):
        sampler.add(1e-4)
    assert sampler.add(5) == pytest.approx(5, abs=0.01)
