"""The options that commands share."""

import contextlib
import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from gpu_worker.heartbeat import WorkerTiming
from gpu_worker.logs import log_to_stderr
from jobs.model.errors import ConfigurationError
from jobs.model.job import Priority
from jobs.model.limits import Limits
from jobs.policies.order import Order
from jobs.policies.quota import TenantQuota
from jobs.policies.scaling import TARGETS, ScalingConfig

if TYPE_CHECKING:
    from headrace.client import ServiceClient

PACKAGES = ("api", "gpu_worker", "headrace", "jobs")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DATA_HOME = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")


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
    ] = WorkerTiming.lease


@dataclass(frozen=True)
class Recovery:
    checkpoint_seconds: Annotated[
        float, Option(min=0.1, help="How often unfinished answers are saved.")
    ] = WorkerTiming.checkpoint
    stall_seconds: Annotated[
        float, Option(min=1, help="How long one step may take before the engine counts as hung.")
    ] = WorkerTiming.stall
    grace_seconds: Annotated[
        float, Option(min=0, help="How long running jobs get to finish after SIGTERM.")
    ] = WorkerTiming.grace

    def timing(self, lease_seconds: float) -> WorkerTiming:
        return WorkerTiming(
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
class Scaling:
    latency_target: Annotated[
        list[str] | None,
        Option(
            metavar="PRIORITY=SECONDS",
            help="From submit to result, for single jobs. Repeatable.",
            show_default=" ".join(f"{p.label}={seconds:g}" for p, seconds in TARGETS.items()),
        ),
    ] = None
    min_workers: Annotated[int, Option(min=0, help="The fewest desired for each model.")] = (
        ScalingConfig.min_workers
    )
    max_workers: Annotated[int, Option(min=1, help="The most desired for each model.")] = (
        ScalingConfig.max_workers
    )
    cold_start_seconds: Annotated[
        int, Option(min=0, max=86_400, help="From desiring a worker to its first job.")
    ] = int(ScalingConfig.cold_start_seconds)
    scale_down_seconds: Annotated[
        int, Option(min=0, max=86_400, help="How long a worker stays desired after it was needed.")
    ] = int(ScalingConfig.scale_down_seconds)

    def config(self) -> ScalingConfig:
        if self.min_workers > self.max_workers:
            raise ConfigurationError("--min-workers is more than --max-workers")
        return ScalingConfig(
            min_workers=self.min_workers,
            max_workers=self.max_workers,
            cold_start_seconds=self.cold_start_seconds,
            scale_down_seconds=self.scale_down_seconds,
            targets=TARGETS | dict(map(_read_target, self.latency_target or ())),
        )


def _read_target(text: str) -> tuple[Priority, float]:
    name, _, number = text.partition("=")
    with contextlib.suppress(KeyError, ValueError):
        if 0 < (seconds := float(number)) < math.inf:
            return Priority.named(name), seconds
    raise ConfigurationError(f"--latency-target should be like normal=300, not {text!r}")


@dataclass(frozen=True)
class Logging:
    log_format: Annotated[Literal["text", "json"], Option(help="json gives an object a line.")] = (
        "text"
    )
    log_level: Annotated[
        Literal["debug", "info", "warning"], Option(help="debug adds each start, and batch lines.")
    ] = "info"

    def apply(self) -> None:
        os.environ.update(HEADRACE_LOG_FORMAT=self.log_format, HEADRACE_LOG_LEVEL=self.log_level)
        log_to_stderr(*PACKAGES)


@dataclass(frozen=True)
class Remote:
    url: Annotated[str, Option(help="Of the service.")] = "http://localhost:8000"
    api_key: Annotated[str | None, Option(help="Sent to --url.")] = None
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False

    def client(self) -> "ServiceClient":
        from headrace.client import ServiceClient

        return ServiceClient(self.url, self.api_key)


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

    def quota(self) -> dict[str, Any]:
        """Those that were given."""
        given = {
            f.name: value
            for f in fields(TenantQuota)
            if (value := getattr(self, f.name)) is not None
        }
        if any(isinstance(value, float) and math.isnan(value) for value in given.values()):
            raise ConfigurationError("A weight or a rate should be a number")
        if self.max_priority:
            given["max_priority"] = Priority.named(self.max_priority).value
        limits = ("max_running", "requests_per_minute")
        return given | {name: None for name in limits if given.get(name) == 0}
