"""The `headrace` command, with a no-op runtime in place of each local engine."""

from collections.abc import Sequence

from benchmarks.batches.no_op import NoOpRuntime
from gpu_worker.runtime.upstream.source import AnySource
from headrace.cli import main
from headrace.inference_options import InferenceOptions
from headrace.process import Process


def add_workers(self: Process, sources: Sequence[AnySource], inference: InferenceOptions) -> None:
    for source in sources:
        self.add_runtime(NoOpRuntime(source.name))


if __name__ == "__main__":
    Process.add_workers = add_workers  # type: ignore[method-assign]
    main()
