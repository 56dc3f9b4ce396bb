"""The `headrace` command, with a no-op runtime in place of each local engine."""

from collections.abc import Sequence
from contextlib import nullcontext

from benchmarks.batches.no_op import NoOpRuntime
from gpu_worker.runtime.upstream.source import AnySource
from headrace.cli import main
from headrace.process import Process
from headrace.run import host


def add_workers(self: Process, sources: Sequence[AnySource], *_: object, **__: object) -> None:
    for source in sources:
        self.add_runtime(NoOpRuntime(source.name))


if __name__ == "__main__":
    Process.add_workers = add_workers  # type: ignore[method-assign]
    vars(host)["start_engines"] = lambda *_: nullcontext([])
    main()
