"""Upgrade tests: the current code reads each recorded release's data and finishes its work."""

import sys
from dataclasses import dataclass

import pytest
from standardwebhooks import Webhook

from tests.releases.compatibility import broken_metrics, changed_values
from tests.releases.installation import Installation
from tests.releases.recording import Recording
from tests.releases.replay import DATABASES, replay_run, replay_service
from tests.support import faulty_engine

*OLDER, NEWEST = Recording.find_all()
RELEASES = [
    pytest.param(each, id=each.folder.name, marks=[pytest.mark.long] if each in OLDER else [])
    for each in [*OLDER, NEWEST]
]


@dataclass(repr=False)
class Upgrade:
    """What the release did with its own data, and what the current code did with the same data."""

    scenario: dict
    expected: dict
    seen: dict
    webhooks: list
    num_resumed_tokens: int

    def assert_same(self, topic):
        assert self.expected[topic]
        assert list(changed_values(self.expected[topic], self.seen[topic], topic)) == []


@pytest.fixture(scope="module", params=RELEASES)
def recording(request):
    return request.param


@pytest.fixture(scope="module", params=DATABASES)
def upgrade(request, recording, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("upgrade")
    # The `faulty_engine` hook injects no fault here. It only counts tokens, by appending a byte to
    # this file for each.
    (generated := folder / "generated").touch()
    settings = {"PYTHONPATH": faulty_engine.__path__[0], "FAULTS": str(folder)}
    installation = Installation(sys.executable, folder, **settings)
    if kind == "sqlite":
        url = installation.sqlite_url
    else:
        url = request.getfixturevalue("postgresql").new_database()
    replayed = replay_service(installation, recording, kind, url, lambda: generated.stat().st_size)
    scenario, expected = (recording.read(f"{kind}/{n}.json") for n in ("scenario", "expected"))
    return Upgrade(scenario, expected, *replayed)


def test_every_stored_object_has_the_values_that_the_release_returned(upgrade):
    upgrade.assert_same("objects")


def test_keys_and_tenant_quotas_still_apply(upgrade):
    upgrade.assert_same("access")


def test_paused_queues_stay_paused(upgrade):
    upgrade.assert_same("paused")


def test_counters_keep_their_totals(upgrade):
    upgrade.assert_same("counters")


def test_metrics_keep_their_names_types_and_labels(upgrade):
    assert upgrade.expected["metrics"]
    assert list(broken_metrics(upgrade.expected["metrics"], upgrade.seen["metrics"])) == []


def test_a_half_written_answer_resumes_from_its_checkpoint(upgrade):
    upgrade.assert_same("half-written job")
    assert upgrade.num_resumed_tokens == upgrade.scenario["tokens left"]


def test_a_half_written_stream_resumes_with_no_gap_or_repeat(upgrade):
    upgrade.assert_same("stream")


def test_waiting_jobs_get_the_answers_that_the_release_gave(upgrade):
    upgrade.assert_same("waiting jobs")


def test_a_running_batch_finishes_with_each_line_once(upgrade):
    upgrade.assert_same("batch")


def test_idempotency_keys_and_the_response_cache_find_stored_results(upgrade):
    upgrade.assert_same("repeated requests")


def test_pending_webhooks_are_delivered_and_signed_with_the_stored_secrets(upgrade):
    upgrade.assert_same("deliveries")
    upgrade.assert_same("events")
    secrets = upgrade.scenario["secrets"]
    assert sorted(message.path for message in upgrade.webhooks) == sorted(secrets)
    for message in upgrade.webhooks:
        for secret in secrets[message.path]:
            Webhook(secret).verify(message.body, message.headers)


def test_an_interrupted_run_finishes_and_repeats_no_line(recording, tmp_path):
    seen = replay_run(Installation(sys.executable, tmp_path), recording)
    assert list(changed_values(recording.read("run/expected.json"), seen)) == []
