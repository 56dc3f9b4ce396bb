from jobs.model.estimate import Estimate
from jobs.policies import affinity
from jobs.policies.affinity import PrefixIndex, SlotUse, can_take

SYSTEM = "s" * 600


def key(text):
    return Estimate.of(text, 1).prefix


def test_the_worker_with_the_longest_start_holds_a_prompt():
    known = PrefixIndex()
    known.note("cache", key(SYSTEM + "a" * 500), "first")
    known.note("cache", key(SYSTEM + "b" * 500), "second")
    assert known.find("cache", key(SYSTEM + "a" * 600)) == "first"
    assert known.find("cache", key(SYSTEM + "c" * 500)) == "second"  # the last to run SYSTEM
    assert known.find("cache", key(SYSTEM + "c" * 5000)) is None  # too small a part of it
    assert known.find("another", key(SYSTEM)) is None
    assert known.find("cache", key("short")) is None


def test_the_prefix_that_ran_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "REMEMBERED", 2)
    known = PrefixIndex()
    for letter in "abac":
        known.note("cache", key(letter * 300), letter)
    assert [known.find("cache", key(letter * 300)) for letter in "abc"] == ["a", None, "c"]


def test_a_holder_must_live_have_the_slots_and_not_be_far_ahead():
    fleet = {"small": SlotUse(4, 3), "large": SlotUse(64, 17)}
    assert [can_take("small", jobs, fleet) for jobs in (1, 2)] == [True, False]
    assert [can_take("large", jobs, fleet) for jobs in (2, 3)] == [True, False]
    assert not can_take("gone", 1, fleet)
