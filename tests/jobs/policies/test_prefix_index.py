from jobs.model.estimate import Estimate
from jobs.policies import affinity
from jobs.policies.affinity import PrefixIndex, SlotUse, can_take

SYSTEM = "s" * 600


def key(text):
    return Estimate.of(text, 1).prefix


def test_the_worker_with_the_longest_matching_prefix_is_found():
    index = PrefixIndex()
    index.record("cache", key(SYSTEM + "a" * 500), "first")
    index.record("cache", key(SYSTEM + "b" * 500), "second")
    assert index.find("cache", key(SYSTEM + "a" * 600)) == "first"
    # Both workers share only SYSTEM with this prompt, so the worker recorded last wins.
    assert index.find("cache", key(SYSTEM + "c" * 500)) == "second"
    # SYSTEM is too small a share of this long prompt to count as a match.
    assert index.find("cache", key(SYSTEM + "c" * 5000)) is None
    assert index.find("another", key(SYSTEM)) is None
    assert index.find("cache", key("short")) is None


def test_the_prefix_that_ran_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_INDEXED_PREFIXES", 2)
    index = PrefixIndex()
    for letter in "abac":
        index.record("cache", key(letter * 300), letter)
    assert [index.find("cache", key(letter * 300)) for letter in "abc"] == ["a", None, "c"]


def test_a_worker_can_take_jobs_only_if_it_is_alive_has_free_slots_and_is_not_far_ahead():
    fleet = {"small": SlotUse(4, 3), "large": SlotUse(64, 17)}
    assert [can_take("small", jobs, fleet) for jobs in (1, 2)] == [True, False]
    assert [can_take("large", jobs, fleet) for jobs in (2, 3)] == [True, False]
    assert not can_take("gone", 1, fleet)
