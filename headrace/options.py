"""The options that commands share."""

import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from gpu_worker.engine.options import (
    DEFAULT_LIMITS,
    BackendName,
    DtypeName,
    EngineOptions,
    Quantization,
)
from gpu_worker.heartbeat import Timing
from jobs.errors import ConfigurationError
from jobs.job import Priority
from jobs.limits import Limits
from jobs.policies.order import Order
from jobs.policies.terms import Terms

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DATA_HOME = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
CPU, GPU = DEFAULT_LIMITS["cpu"], DEFAULT_LIMITS["cuda"]


@dataclass(frozen=True)
class Storage:
    data_dir: Annotated[Path, Option(help="The folder of the SQLite database.")] = (
        DATA_HOME / "headrace"
    )
    database_url: Annotated[
        str | None, Option(help="postgresql://USER:PASSWORD@HOST/NAME, in place of SQLite.")
    ] = None


@dataclass(frozen=True)
class Queueing:
    broker_url: Annotated[
        str, Option(help="redis://HOST, amqp://USER:PASSWORD@HOST, or memory:// in one process.")
    ] = "memory://"
    lease_seconds: Annotated[
        float, Option(min=1, help="How long a part may be silent before others take its work.")
    ] = Timing.lease


@dataclass(frozen=True)
class Recovery:
    checkpoint_seconds: Annotated[
        float, Option(min=0.1, help="How often unfinished answers are saved.")
    ] = Timing.checkpoint
    stall_seconds: Annotated[
        float, Option(min=1, help="How long one step may take before the engine counts as hung.")
    ] = Timing.stall
    grace_seconds: Annotated[
        float, Option(min=0, help="How long running jobs get to finish after SIGTERM.")
    ] = Timing.grace

    def timing(self, lease_seconds: float) -> Timing:
        return Timing(
            lease=lease_seconds,
            stall=self.stall_seconds,
            checkpoint=self.checkpoint_seconds,
            grace=self.grace_seconds,
        )


@dataclass(frozen=True)
class Http:
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000


@dataclass(frozen=True)
class Auth:
    admin_key: Annotated[
        str | None, Option(help="Store this as an admin key of the default tenant.")
    ] = None
    no_auth: Annotated[
        bool, Option("--no-auth", help="Listen beyond loopback though there is no API key.")
    ] = False
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name to answer at while there is no key. Repeatable."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class InputLimits(Limits):
    max_request_bytes: Annotated[
        int, Option(min=1, help="The largest JSON request, or line of a file.")
    ] = Limits.max_request_bytes
    max_json_depth: Annotated[int, Option(min=8, max=200, help="Its deepest nesting.")] = (
        Limits.max_json_depth
    )
    max_file_bytes: Annotated[int, Option(min=1, help="The largest file.")] = Limits.max_file_bytes
    max_batch_requests: Annotated[
        int, Option(min=1, max=10**8, help="The most requests in one batch.")
    ] = Limits.max_batch_requests
    max_validation_errors: Annotated[
        int, Option(min=1, max=10_000, help="The most faults reported for one file.")
    ] = Limits.max_validation_errors
    max_waiting_jobs: Annotated[
        int, Option(min=1, help="The most queued jobs of one tenant, outside batches.")
    ] = Limits.max_waiting_jobs
    max_queue_seconds: Annotated[
        float | None, Option(min=0, help="Refuse a job that is expected to wait longer.")
    ] = None


@dataclass(frozen=True)
class Ordering:
    order: Annotated[
        Order,
        Option(help="Of a tenant's work within a priority. With shortest, waiting counts too."),
    ] = Order.ARRIVAL


@dataclass(frozen=True)
class Webhooks:
    webhook_secret: Annotated[
        str | None,
        Option(help="Signs the events sent to a webhook_url.", show_default="a random one"),
    ] = None
    webhook_allow: Annotated[
        list[str] | None,
        Option(metavar="CIDR", help="A private range that webhooks may go to. Repeatable."),
    ] = None
    webhook_timeout: Annotated[
        float, Option(min=0.1, max=300, help="Seconds that a receiver has to answer.")
    ] = 10


@dataclass(frozen=True)
class Keeping:
    retention_days: Annotated[
        float, Option(min=0, help="How long results, files and the delivery log are kept.")
    ] = 30


@dataclass(frozen=True)
class RunTarget:
    url: Annotated[str | None, Option(help="A service to run it on, in place of this machine.")] = (
        None
    )
    api_key: Annotated[str | None, Option(help="Sent to --url.")] = None
    model: Annotated[
        str | None,
        Option(help="In place of the lines' own: as for serve, or a name that --url knows."),
    ] = None
    data_dir: Annotated[
        Path | None, Option(help="The folder of its database.", show_default="beside the output")
    ] = None


@dataclass(frozen=True)
class Probes:
    health_host: Annotated[str, Option(help="The address of --health-port.")] = "127.0.0.1"
    health_port: Annotated[
        int | None, Option(min=1, max=65535, help="Answer /healthz and /readyz on this port.")
    ] = None


@dataclass(frozen=True)
class Inference:
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = EngineOptions.device
    backend: Annotated[
        BackendName, Option(help="The kernels. reference is plain torch, and slow.")
    ] = EngineOptions.backend
    dtype: Annotated[DtypeName, Option(help="Of the weights and the KV cache.")] = (
        EngineOptions.dtype
    )
    quantize: Annotated[
        Quantization, Option(help="int8 halves the weights' memory, and changes some answers.")
    ] = EngineOptions.quantize
    prompt_lookup: Annotated[
        bool | None,
        Option(help="Guess tokens from the text so far.", show_default="CPU: on; GPU: off"),
    ] = None
    draft_model: Annotated[
        str | None,
        Option(metavar="SOURCE", help="A smaller model of the same family, to guess tokens."),
    ] = None
    max_batch_size: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            help="Jobs that run at once.",
            show_default=f"CPU: {CPU.sequences}; GPU: {GPU.sequences}",
        ),
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="Tokens computed in one step.",
            show_default=f"CPU: {CPU.tokens}; GPU: {GPU.tokens}",
        ),
    ] = None
    max_wait_ms: Annotated[
        float,
        Option(min=0, max=10_000, help="How long an idle engine gathers jobs before it starts."),
    ] = EngineOptions.max_wait_ms
    max_context: Annotated[
        int | None, Option(min=2, help="Tokens of prompt and answer.", show_default="the model's")
    ] = None
    kv_cache_mb: Annotated[
        int | None,
        Option(
            min=1, help="In MiB.", show_default="CPU: a third of free memory; GPU: all that fits"
        ),
    ] = None
    gpu_memory_fraction: Annotated[
        float, Option(min=0.01, max=1, help="The share of a GPU's memory to use.")
    ] = EngineOptions.gpu_memory_fraction
    cuda_graphs: Annotated[bool, Option(help="Replay decode steps from recordings.")] = (
        EngineOptions.cuda_graphs
    )
    default_max_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="For a job that gives no max_tokens.",
            show_default="chat: all that fits; text: 16",
        ),
    ] = None

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**{f.name: getattr(self, f.name) for f in fields(EngineOptions)})


@dataclass(frozen=True)
class TenantChanges:
    weight: Annotated[
        float | None, Option(min=0.001, max=10**6, help="Its share of a priority; 1 at first.")
    ] = None
    max_running: Annotated[
        int | None, Option(min=0, max=10**9, help="The most jobs that run at once; 0 for no cap.")
    ] = None
    reserved_slots: Annotated[
        int | None, Option(min=0, max=10**9, help="On each model. Others borrow them until wanted.")
    ] = None
    requests_per_minute: Annotated[
        float | None, Option(min=0, max=10**9, help="New jobs and batches; 0 for no limit.")
    ] = None
    max_priority: Annotated[
        Literal["high", "normal", "low"] | None, Option(help="The highest that it may use.")
    ] = None
    webhook_secret: Annotated[
        str | None, Option(help="Signs the events sent to a webhook_url.")
    ] = None

    def terms(self) -> dict[str, Any]:
        """Those that were given."""
        given = {
            f.name: value for f in fields(Terms) if (value := getattr(self, f.name)) is not None
        }
        if any(isinstance(value, float) and math.isnan(value) for value in given.values()):
            raise ConfigurationError("A weight or a rate should be a number")
        if self.max_priority:
            given["max_priority"] = Priority.named(self.max_priority).value
        limits = ("max_running", "requests_per_minute")
        return given | {name: None for name in limits if given.get(name) == 0}
