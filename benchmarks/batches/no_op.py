"""A real worker whose engine answers at once with one token. `python -m` runs it."""

import os
from collections.abc import Callable
from pathlib import Path

from gpu_worker.chat_template import ChatTemplate
from gpu_worker.engine.options import DEFAULT_LIMITS
from gpu_worker.engine.request import Capacity, Output, Request
from gpu_worker.engine_process import EngineEvent, EngineProcess, Ready, Report
from gpu_worker.logs import log_to_stderr
from gpu_worker.tokenizer import Tokenizer
from gpu_worker.worker import ServedModel
from headrace.options import Queueing, Storage
from headrace.process import Process

MODEL = "no-op"


class NoOpEngine(EngineProcess):
    def __init__(self, on_event: Callable[[EngineEvent], None]) -> None:
        self._on_event = on_event
        on_event(
            Ready(
                Path(), "none", Capacity(8192, 8192, DEFAULT_LIMITS["cuda"].sequences), "no engine"
            )
        )

    def send(self, requests: list[Request], aborts: list[str]) -> None:
        self._on_event(Report([Output(r.id, 0, "length", 0) for r in requests]))

    def stop(self) -> None:
        pass


class NoOpTemplate(ChatTemplate):
    def __init__(self) -> None:
        pass

    def render(self, *_: object, **__: object) -> str:
        return ""


class NoOpTokenizer(Tokenizer):
    def __init__(self, _: Path, max_context: int) -> None:
        self.max_context, self.end_tokens = max_context, frozenset()
        self.template = NoOpTemplate()

    def encode_chat(self, rendered: str) -> list[int]:
        return [0]

    def decode(self, tokens: list[int]) -> str:
        return "word " * len(tokens)


def main() -> None:
    log_to_stderr()
    storage = Storage(database_url=os.environ["HEADRACE_DATABASE_URL"])
    process = Process(storage, Queueing(os.environ["HEADRACE_BROKER_URL"]))
    process.join_cluster()
    process.add_model(ServedModel(MODEL, NoOpEngine, NoOpTokenizer))
    process.run()


if __name__ == "__main__":
    main()
