"""Holds requests with images until the scheduler is ready for them, and then encodes their images.

A waiting request has only its files, so a backlog takes little memory. Encoding comes before
scheduling, so a broken image fails its own request before any page is cached for it.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from gpu_worker.engine.core.scheduler import Scheduler
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.executor.images import EncodedImage, VisionTower
from gpu_worker.engine.grammars.constraint import Constraint
from gpu_worker.engine.request import Request

CACHE_BYTES = 512 * 2**20
# After this long, encoding pauses for a step, so that running and urgent requests get their turn.
SECONDS_PER_STEP = 0.5


class WaitingRequest(NamedTuple):
    request: Request
    constraint: Constraint | None
    encoded: list[EncodedImage]


class ImageQueue:
    def __init__(self, tower: VisionTower, scheduler: Scheduler) -> None:
        self.tower, self._scheduler = tower, scheduler
        self._waiting: dict[str, WaitingRequest] = {}
        # As in the prefix cache, the key has the request's salt. The oldest entry comes first.
        self._cache: OrderedDict[tuple[str, bytes], EncodedImage] = OrderedDict()
        self._cached_bytes = 0

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request, constraint: Constraint | None) -> None:
        self._waiting[request.id] = WaitingRequest(request, constraint, [])

    def forget(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)

    def feed_scheduler(self) -> Iterator[tuple[str, Exception]]:
        """Pass on enough requests to fill a step, and yield the error of each that fails."""
        deadline = time.monotonic() + SECONDS_PER_STEP
        while self._waiting and time.monotonic() < deadline:
            request, constraint, encoded = min(self._waiting.values(), key=_order)
            if self._is_step_full(request.priority):
                return
            try:
                encoded.append(self._encode(request, len(encoded)))
                if len(encoded) == len(request.images):
                    self.forget(request.id)
                    self._scheduler.add(request, constraint, encoded)
            except Exception as error:
                self.forget(request.id)
                yield request.id, error

    def _is_step_full(self, priority: int) -> bool:
        scheduler = self._scheduler
        ahead = [s.length for s in scheduler.waiting if s.priority <= priority]
        return len(ahead) >= scheduler.limits.sequences or sum(ahead) >= scheduler.limits.tokens

    def _encode(self, request: Request, index: int) -> EncodedImage:
        image, name = request.images[index], f"Image {index + 1}"
        if (key := (request.cache_salt, image.digest)) not in self._cache:
            self._cache[key] = self.tower.encode(image.file, name)
            self._cached_bytes += self._cache[key].features.nbytes
        self._cache.move_to_end(key)
        encoded = self._cache[key]
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].features.nbytes
        if encoded.length != image.length:
            raise RequestError("invalid_image", f"{name} is not of the size that its header gives.")
        return encoded


def _order(waiting: WaitingRequest) -> tuple[int, bool]:
    """As in the scheduler, a request that continues an answer goes first within its priority."""
    return waiting.request.priority, not waiting.request.generated
