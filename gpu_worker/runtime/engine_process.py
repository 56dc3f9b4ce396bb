"""Runs the engine in a process of its own, and talks to it over a pipe.

The worker's I/O then never holds the engine's GIL, and a fault in a GPU kernel takes down only the
engine. With tensor parallelism, each further rank has a process too, and they all end together.
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_worker.engine.config.reader import Reader
from gpu_worker.engine.errors import RequestError, SetupError, as_draft_error, as_request_error
from gpu_worker.engine.hardware.numa import pin_to
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Activity, EngineCapacity, Output, Request, Vector
from gpu_worker.logs import log_to_stderr
from gpu_worker.runtime.delegation import DelegatedReader, as_setup_error, serve_reads
from gpu_worker.runtime.load_progress import LoadProgress
from gpu_worker.runtime.model_source import FetchedModel, ModelSource, fingerprint

if TYPE_CHECKING:
    from gpu_worker.engine.embedder import Embedder
    from gpu_worker.engine.engine import Engine
    from gpu_worker.engine.executor.images import VisionTower

log = logging.getLogger(__name__)

# After each operation, torch's idle threads spin this many times before they sleep. By default they
# spin for milliseconds, on cores that the CPU kernels' threads or other processes need.
OPENMP_SPINS = 2000


class EngineGone(Exception):
    """The engine ended before it could answer, which is no fault of the job that asked."""


@dataclass(frozen=True)
class EngineLoading:
    """The message that the engine process sends whenever a long task has made progress."""

    # This is set once, when the files are there, so that the worker can load the tokenizer.
    folder: Path | None = None


@dataclass(frozen=True)
class EngineReady:
    fetched: FetchedModel
    capacity: EngineCapacity
    description: str


@dataclass(frozen=True)
class StepReport:
    """The message that the engine process sends to the worker after each step."""

    outputs: Sequence[Output | Vector]
    rejections: dict[str, RequestError] = field(default_factory=dict)
    activity: Activity = field(default_factory=Activity)
    seconds: float = 0


@dataclass(frozen=True)
class EngineExited:
    code: int | None


EngineEvent = EngineLoading | EngineReady | StepReport | EngineExited | SetupError


class EngineProcess:
    def __init__(self, source: ModelSource | FetchedModel, options: EngineOptions) -> None:
        """Start loading the model. Its events wait until `listen` is called."""
        self.source, self.options = source, options
        self.was_killed = self._has_hung_up = False
        self.started_at = self.heard_at = time.monotonic()
        # A forked child would inherit locks held by other threads, and CUDA breaks after a fork.
        context = multiprocessing.get_context("spawn")
        links = [context.Pipe() for _ in range(options.tensor_parallel - 1)]
        pipes = [context.Pipe() for _ in range(options.tensor_parallel)]
        self._pipes, (own, *others) = [pipe for pipe, _ in pipes], [child for _, child in pipes]
        reads, own_reads = context.Pipe()
        self._sizes, own_sizes = context.Pipe()
        self._sizes_lock = threading.Lock()
        arguments = (
            own,
            own_reads,
            own_sizes,
            source,
            options,
            [to_follower for to_follower, _ in links],
        )
        self._processes = [context.Process(target=_main, args=arguments, daemon=True)]
        for pipe, (_, to_leader) in zip(others, links, strict=True):
            self._processes.append(
                context.Process(target=_follow, args=(pipe, to_leader, options.device), daemon=True)
            )
        for process in self._processes:
            process.start()
        for end in (own, own_reads, own_sizes, *others, *chain(*links)):
            end.close()
        threading.Thread(target=serve_reads, args=(reads,), daemon=True).start()

    def listen(self, on_event: Callable[[EngineEvent], None]) -> None:
        self.heard_at = time.monotonic()
        self._reader = threading.Thread(target=self._read, args=(on_event,), daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        """Any thread may read this. It turns false before the `EngineExited` event."""
        return not (self.was_killed or self._has_hung_up)

    def send(self, requests: list[Request], aborts: list[str]) -> None:
        # Sending fails if the engine has died, which an `EngineExited` event will soon report.
        with contextlib.suppress(OSError):
            self._pipes[0].send((requests, aborts))

    def text_for_image(self, size: tuple[int, int]) -> str:
        """Ask the model's processor, which needs torch, from any thread."""
        try:
            with self._sizes_lock:
                self._sizes.send(size)
                reply: str | RequestError = self._sizes.recv()
        except (EOFError, OSError) as error:
            raise EngineGone from error
        if isinstance(reply, RequestError):
            raise reply
        return reply

    def kill(self) -> None:
        """Kill the engine, from any thread. An `EngineExited` event follows."""
        self.was_killed = True
        for process in self._processes:
            process.kill()

    def stop(self) -> None:
        self.kill()
        self._reader.join()
        for pipe in self._pipes:
            pipe.close()

    def _read(self, on_event: Callable[[EngineEvent], None]) -> None:
        """Pass on the ranks' messages until one of them ends, and then end the others."""
        rank = 0
        with contextlib.suppress(EOFError, OSError):
            while True:
                ready = wait(self._pipes)
                # A follower's failure comes first, since it makes the leader fail as well.
                rank = max(n for n, pipe in enumerate(self._pipes) if pipe in ready)
                event = self._pipes[rank].recv()
                self.heard_at = time.monotonic()
                on_event(event)
        self._has_hung_up = True
        ended = self._processes[rank]
        for process in self._processes:
            if process is not ended:
                process.kill()
        for process in self._processes:
            process.join()
        on_event(EngineExited(ended.exitcode))


def init_child_process() -> None:
    # Ctrl-C and service managers signal the whole process group, but the parent stops this child.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    log_to_stderr("gpu_worker")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPINS))


def _main(
    pipe: Connection,
    reads: Connection,
    sizes: Connection,
    source: ModelSource | FetchedModel,
    options: EngineOptions,
    followers: list[Connection],
) -> None:
    init_child_process()
    with _reporting_load_errors(
        pipe, source.folder if isinstance(source, FetchedModel) else source.location
    ):
        pin_to(options.device)
        engine, fetched = _load(pipe, source, options, followers, DelegatedReader(reads))
    with _serving():
        if images := getattr(engine, "images", None):
            images.tower.on_progress = partial(pipe.send, EngineLoading())
            threading.Thread(
                target=_describe_images, args=(sizes, images.tower), daemon=True
            ).start()
        pipe.send(EngineReady(fetched, engine.capacity, engine.describe()))
        while True:
            pipe.send(_step(pipe, engine, options.max_wait_ms / 1000))


def _describe_images(sizes: Connection, tower: "VisionTower") -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            size = sizes.recv()
            try:
                sizes.send(tower.text_for(size))
            except Exception as error:
                sizes.send(as_request_error("for an image's tokens", error))


def _follow(pipe: Connection, leader: Connection, device: str) -> None:
    """Run a rank after the first. It sends the worker nothing once it has loaded."""
    init_child_process()
    # Wait for the leader's `Invitation` before importing torch, since an encoder sends none.
    leader.poll(None)
    with (
        _reporting_load_errors(pipe, "a shard of the model"),
        LoadProgress(partial(pipe.send, EngineLoading())) as progress,
    ):
        pin_to(device)
        import torch

        from gpu_worker.engine.loading import load_follower

        runner = load_follower(leader, progress.note_step)
    with _serving(), torch.inference_mode():
        while True:
            runner.forward(leader.recv())


@contextlib.contextmanager
def _reporting_load_errors(pipe: Connection, what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        pipe.send(as_setup_error(error, what))
        os._exit(1)


@contextlib.contextmanager
def _serving() -> Iterator[None]:
    # Without freezing, a full garbage collection would scan torch's objects and delay a step.
    gc.freeze()
    # A large step makes thousands of short-lived objects, which need no collection to be freed.
    gc.set_threshold(20_000)
    try:
        yield
    except (EOFError, ConnectionError):
        pass  # The worker or another rank has exited, so this one exits too.
    except Exception:
        log.exception("The engine failed")
    # `os._exit` skips CUDA's clean-up, which can hang after a device fault or a lack of memory.
    os._exit(1)


def _load(
    pipe: Connection,
    source: ModelSource | FetchedModel,
    options: EngineOptions,
    followers: list[Connection],
    reader: Reader,
) -> tuple["Engine | Embedder", FetchedModel]:
    report = partial(pipe.send, EngineLoading())
    with LoadProgress(report):
        # Collecting garbage would take a quarter of the time of torch's import, and find little.
        gc.disable()
        from gpu_worker.engine.loading import load_any_engine

        gc.freeze()
        gc.enable()
    fetched = (
        source if isinstance(source, FetchedModel) else _fetch(source, options, reader, report)
    )
    pipe.send(EngineLoading(folder := fetched.folder))
    with LoadProgress(report) as progress:
        engine = load_any_engine(
            folder, options, fetched.draft_folder, progress.note_step, followers, reader
        )
        engine.warm_up()
        # This comes last, so that it also catches files that changed while they were being read.
        if fingerprint(folder, options, progress.note_step) != fetched.weights.fingerprint:
            raise SetupError(
                f"The files in {folder} have changed since this worker first read them. "
                "Start it again to serve the new ones."
            )
    return engine, fetched


def _fetch(
    source: ModelSource, options: EngineOptions, reader: Reader, report: Callable[[], None]
) -> FetchedModel:
    with as_draft_error():
        draft = ModelSource.parse(text, option="it") if (text := options.draft_model) else None
    downloads = [folder for each in (source, draft) if each and (folder := each.download_folder)]
    with LoadProgress(report, downloads) as progress:
        from gpu_worker.engine.loading import check_draft, check_model

        # Links are followed now, because a deployment may later point them at other weights.
        folder = source.fetch(partial(check_model, options=options, reader=reader)).resolve()
        weights = source.weights
        with as_draft_error():
            draft_folder = (
                draft.fetch(partial(check_draft, reader=reader)).resolve() if draft else None
            )
        weights = weights._replace(fingerprint=fingerprint(folder, options, progress.note_step))
    return FetchedModel(source.name, folder, draft_folder, weights)


def _step(pipe: Connection, engine: "Engine | Embedder", max_wait: float) -> StepReport:
    rejections = {} if engine.has_work else _wait_for_requests(pipe, engine, max_wait)
    start = time.monotonic()
    rejections |= _receive(pipe, engine)
    outputs = engine.step()
    rejections |= engine.take_failures()
    seconds = time.monotonic() - start
    return StepReport(outputs, rejections, engine.activity, seconds)


def _wait_for_requests(
    pipe: Connection, engine: "Engine | Embedder", max_wait: float
) -> dict[str, RequestError]:
    """Block until a message arrives, then wait up to `max_wait` for more to fill the first step."""
    pipe.poll(None)
    deadline, rejections = time.monotonic() + max_wait, _receive(pipe, engine)
    while engine.has_work and engine.should_wait_for_more:
        if (left := deadline - time.monotonic()) <= 0 or not pipe.poll(left):
            break
        rejections |= _receive(pipe, engine)
    return rejections


def _receive(pipe: Connection, engine: "Engine | Embedder") -> dict[str, RequestError]:
    """Apply the requests and aborts waiting in the pipe. Return the rejected requests' errors."""
    rejections = {}
    while pipe.poll():
        requests, aborts = pipe.recv()
        for request in requests:
            try:
                engine.add(request)
            except Exception as error:
                rejections[request.id] = as_request_error(request.id, error)
        for request_id in aborts:
            engine.abort(request_id)
    return rejections


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
