"""Tracks whether an upstream server can run jobs, and which of its models runs them."""

import asyncio
import contextlib
import hashlib
import logging
import math
from collections.abc import Callable
from typing import Any

from gpu_worker.runtime.upstream.client import UpstreamClient
from gpu_worker.runtime.upstream.errors import (
    RequestRejected,
    ServerBusy,
    ServerDown,
    ServerFault,
    UpstreamError,
)
from gpu_worker.runtime.upstream.replies import CHAT, CLASSIFY, EMBEDDINGS, RERANK, check_reply
from gpu_worker.runtime.upstream.source import UpstreamConfig, UpstreamSource
from jobs.model.clock import Clock
from jobs.model.job import Json
from jobs.model.strict_json import to_json
from jobs.model.weights import ServedWeights

log = logging.getLogger(__name__)

# A server that has answered nothing for this long is asked for its list of models.
CHECK_SECONDS = 5.0
FIRST_RECHECK_SECONDS = 0.25
LIST_TIMEOUT_SECONDS = 10.0
# A test request shows whether the server can answer anything at all on an endpoint.
_GREETING = {"messages": [{"role": "user", "content": "Say OK."}]}
TEST_REQUESTS: list[tuple[str, Json]] = [
    # Some servers know only one of the two names for the limit.
    (CHAT, _GREETING | {"max_tokens": 16}),
    (CHAT, _GREETING | {"max_completion_tokens": 16}),
    ("/v1/completions", {"prompt": "OK", "max_tokens": 1}),
    (EMBEDDINGS, {"input": "OK"}),
    (RERANK, {"query": "OK", "documents": ["OK"]}),
    (CLASSIFY, {"input": "OK"}),
]
DENIALS = {402: "wants payment (402)", 403: "refuses the key (403); check --upstream-key"}


class Availability:
    def __init__(
        self,
        source: UpstreamSource,
        client: UpstreamClient,
        config: UpstreamConfig,
        on_change: Callable[[], None],
        clock: Clock,
    ) -> None:
        self._source, self._client, self._config = source, client, config
        self._on_change, self._clock = on_change, clock
        self.is_up = False
        self.reason: str | None = None
        # Once known, the name never changes. Otherwise a server that was restarted with another
        # model would answer in the first model's name.
        self.remote = source.remote
        self.cache_tag, self.weights = "", ServedWeights(source.url)
        self._listed_fingerprint: object = None
        self.reported_slots: int | None = None
        self.is_headrace = False
        self.heard_at = -math.inf
        self._working_endpoint: str | None = None
        # The latest request that has been answered was sent at this time.
        self.worked_at = -math.inf
        # After requests have failed, a list of models does not prove that the server has recovered.
        self._needs_test = False
        self._not_before = 0.0
        self._went_down = asyncio.Event()
        self._testing = asyncio.Lock()
        self._tested_at = -math.inf

    async def watch(self) -> None:
        """Check a silent server now and then, and a server that is down until it recovers."""
        pause = FIRST_RECHECK_SECONDS
        while True:
            now = self._clock()
            is_due = now >= (self.heard_at + CHECK_SECONDS if self.is_up else self._not_before)
            if is_due and await self._check(with_request=self._needs_test) and not self.is_up:
                self._mark_up()
            if self.is_up:
                pause = FIRST_RECHECK_SECONDS
                self._went_down.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(CHECK_SECONDS):
                        await self._went_down.wait()
            if not self.is_up:
                await asyncio.sleep(pause)
                pause = min(2 * pause, CHECK_SECONDS)

    def note_output(self) -> None:
        self.heard_at = self._clock()

    def note_answer(self, endpoint: str, sent_at: float) -> None:
        self.note_output()
        self._working_endpoint, self.worked_at = endpoint, max(self.worked_at, sent_at)

    def mark_down(self, error: UpstreamError, *, needs_test: bool = True) -> None:
        name, self._needs_test = self._source.name, self._needs_test or needs_test
        if isinstance(error, ServerBusy):
            self._not_before = max(self._not_before, self._clock() + error.retry_after)
        if (reason := f"The upstream server of {name} {error.summary}.") != self.reason:
            log.warning("Jobs for %s wait, because %s %s", name, self._source.url, error)
        self.is_up, self.reason = False, reason
        self._went_down.set()
        self._on_change()

    async def has_worked_since(self, moment: float) -> bool:
        """Say whether a request sent after this moment was answered, testing the server if not."""
        if self.worked_at <= moment:
            await self.test(moment)
        return self.is_up and self.worked_at > moment

    async def test(self, since: float | None = None) -> None:
        """Mark the server down if it fails a test request. A test begun `since` then will do."""
        since = self._clock() if since is None else since
        async with self._testing:
            if self.is_up and self._tested_at < since:
                began_at = self._clock()
                await self._check(with_request=True)
                self._tested_at = began_at

    def _mark_up(self) -> None:
        self.is_up, self.reason, self._needs_test = True, None, False
        log.info("Serving %s: %r at %s", self._source.name, self.remote, self._source.url)
        self._on_change()

    async def _check(self, *, with_request: bool) -> bool:
        began_at = self._clock()
        try:
            await self._identify_model()
            if with_request:
                await self._send_test_requests()
        except UpstreamError as error:
            # A full server may be slow or unwilling to take a test, while it answers other jobs.
            if isinstance(error, ServerDown) or self.heard_at < began_at:
                self.mark_down(error, needs_test=with_request)
            return False
        # The server may have been marked down meanwhile, for a cause that this check did not test.
        return (with_request or not self._needs_test) and self._clock() >= self._not_before

    async def _identify_model(self) -> None:
        """Find the model in the server's list. Raise UpstreamError if it is not there."""
        try:
            listed = (await self._fetch("/v1/models", None, LIST_TIMEOUT_SECONDS)).get("data") or []
        except RequestRejected as error:
            hint = "check --upstream-key" if error.status == 403 else "its URL usually ends in /v1"
            raise ServerDown(f"{error.summary} when asked for its models; {hint}") from None
        entries = listed if isinstance(listed, list) else []
        models = {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}
        wanted = self.remote or (next(iter(models)) if len(models) == 1 else self._source.name)
        # Ollama lists `name:latest` for a model that it also serves as `name`.
        if not (entry := models.get(wanted) or models.get(f"{wanted}:latest")):
            raise ServerDown(
                "does not have the model; give its name there after a # in --model",
                f"it has {list(models)!a:.500}, and not {wanted!a}",
            )
        self.is_headrace = entry.get("owned_by") == "headrace"
        if entry.get("owned_by") == "llamacpp":
            self.reported_slots = await self._llama_cpp_slots()
        # The fingerprint leaves out the URL, so that replicas of one model share it.
        listed_as = [wanted, entry.get("root"), entry.get("meta")]
        # Another Headrace lists several weights if its workers differ, and none if it has none.
        weights = entry.get("fingerprint") or entry.get("fingerprints")
        self._listed_fingerprint = weights or self._listed_fingerprint
        listed_as += filter(None, [self._listed_fingerprint])
        defaults = self._config.default_max_tokens, self._config.reasoning_effort
        self.remote = wanted
        self.cache_tag = _identifier([self._source.url, *listed_as, *defaults])
        self.weights = ServedWeights(self._source.url, None, _identifier(listed_as))

    async def _llama_cpp_slots(self) -> int | None:
        with contextlib.suppress(RequestRejected, ServerFault):
            slots: Any = (await self._fetch("/props", None, LIST_TIMEOUT_SECONDS)).get(
                "total_slots"
            )
            return slots if type(slots) is int and slots > 0 else None
        return None

    async def _send_test_requests(self) -> None:
        """Raise UpstreamError unless the server answers a test, or rejects all as invalid.

        Until one endpoint is known to work, all are tried, since few models support them all.
        """
        seconds = min(self._config.stall_seconds, self._config.timeout_seconds)
        sent_at = self._clock()
        failure: UpstreamError | None = None
        for endpoint, body in TEST_REQUESTS:
            if self._working_endpoint not in (None, endpoint):
                continue
            try:
                reply = await self._fetch(endpoint, body | {"model": self.remote}, seconds)
                check_reply(endpoint, reply)
            except RequestRejected as error:
                if error.status in DENIALS:
                    failure = failure or ServerDown(DENIALS[error.status])
            except ServerFault as error:
                failure = failure or error
                # If one test hangs, the others would too.
                if self._clock() >= sent_at + seconds:
                    break
            else:
                self.note_answer(endpoint, sent_at)
                return
        if failure:
            raise failure
        self.worked_at = max(self.worked_at, sent_at)

    async def _fetch(self, endpoint: str, body: Json | None, seconds: float) -> Json:
        try:
            async with asyncio.timeout(seconds):
                return await self._client.fetch(endpoint, body)
        except TimeoutError:
            raise ServerFault(f"has not answered in {seconds:g} seconds") from None


def _identifier(facts: list[object]) -> str:
    return f"upstream_{hashlib.sha256(to_json(facts).encode()).hexdigest()[:16]}"
