"""Groups of options that commands take. A field's name is the public name of its option."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from typer import Option

from gpu_worker.logs import log_to_stderr
from gpu_worker.timing import WorkerTiming
from jobs.model.errors import ConfigurationError
from jobs.model.job import Priority
from jobs.model.limits import DATABASE_TIMEOUT, Limits
from jobs.policies.order import Order
from jobs.policies.scaling import TARGETS, ScalingConfig

if TYPE_CHECKING:
    from jobs.db.database import Database

PACKAGES = ("api", "gpu_worker", "headrace", "jobs")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DATA_HOME = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")


def rejoin_model_variable(models: list[str]) -> list[str]:
    """Undo the split of HEADRACE_MODEL at its spaces, unless each part is like NAME=SOURCE.

    For `worker`, `run` and `map`, the variable may hold one folder that has spaces in its name.
    """
    whole = os.environ.get("HEADRACE_MODEL", "")
    is_one = models and whole.split() == models and not all("=" in part for part in models)
    return [whole] if is_one else models


@dataclass(frozen=True)
class StorageOptions:
    title: ClassVar[str] = "Database"

    data_dir: Annotated[Path, Option(help="The folder of the SQLite database.")] = (
        DATA_HOME / "headrace"
    )
    database_url: Annotated[
        str | None, Option(help="postgresql://USER:PASSWORD@HOST/NAME, instead of SQLite.")
    ] = None
    database_timeout: Annotated[
        float, Option(min=1, max=3600, help="The seconds that the database has to answer a query.")
    ] = DATABASE_TIMEOUT

    def open_database(self) -> "Database":
        from jobs.db.database import Database

        if self.database_url:
            return Database(self.database_url, self.database_timeout)
        return Database.in_folder(self.data_dir.expanduser(), self.database_timeout)


@dataclass(frozen=True)
class QueueOptions:
    title: ClassVar[str] = "Broker"

    broker_url: Annotated[
        str, Option(help="redis://HOST, amqp://USER:PASSWORD@HOST, or memory:// in one process.")
    ] = "memory://"
    lease_seconds: Annotated[
        float,
        Option(min=1, help="How long a process may miss heartbeats before it loses its work."),
    ] = WorkerTiming.lease


@dataclass(frozen=True)
class RecoveryOptions:
    title: ClassVar[str] = "Recovery"

    checkpoint_seconds: Annotated[
        float, Option(min=0.1, help="How often the tokens of unfinished jobs are saved.")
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
class HttpOptions:
    title: ClassVar[str] = "Network"

    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free port.")
    ] = 8000


@dataclass(frozen=True)
class AuthOptions:
    title: ClassVar[str] = "Access"

    admin_key: Annotated[
        str | None, Option(help="A key to store as an admin key of the default tenant.")
    ] = None
    no_auth: Annotated[
        bool, Option("--no-auth", help="Listen beyond loopback though there is no API key.")
    ] = False
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A host name to accept while no API key exists. Repeatable."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LimitOptions(Limits):
    title: ClassVar[str] = "Limits"

    max_request_bytes: Annotated[
        int, Option(min=1, help="The size limit of a JSON request, or of a line of a file.")
    ] = Limits.max_request_bytes
    max_json_depth: Annotated[
        int, Option(min=8, max=200, help="The deepest nesting allowed in a JSON request.")
    ] = Limits.max_json_depth
    max_file_bytes: Annotated[int, Option(min=1, help="The size limit of a file.")] = (
        Limits.max_file_bytes
    )
    max_batch_requests: Annotated[
        int, Option(min=1, max=10**8, help="The most requests in one batch.")
    ] = Limits.max_batch_requests
    max_validation_errors: Annotated[
        int, Option(min=1, max=10_000, help="The most errors reported for one file.")
    ] = Limits.max_validation_errors
    max_waiting_jobs: Annotated[
        int, Option(min=1, help="The most queued jobs of one tenant, outside batches.")
    ] = Limits.max_waiting_jobs
    max_queue_seconds: Annotated[
        float | None, Option(min=0, help="Refuse a job that is expected to wait longer.")
    ] = None


@dataclass(frozen=True)
class OrderingOptions:
    title: ClassVar[str] = "Scheduling"

    order: Annotated[
        Order,
        Option(
            help="The order of a tenant's work within a priority. With shortest, time spent "
            "waiting also moves work forward."
        ),
    ] = Order.ARRIVAL


@dataclass(frozen=True)
class WebhookOptions:
    title: ClassVar[str] = "Webhooks"

    webhook_secret: Annotated[
        str | None,
        Option(help="The secret that signs events sent to a webhook_url.", show_default="random"),
    ] = None
    webhook_allow: Annotated[
        list[str] | None,
        Option(metavar="CIDR", help="A private network that webhooks may be sent to. Repeatable."),
    ] = None
    webhook_timeout: Annotated[
        float, Option(min=0.1, max=300, help="The seconds that a webhook receiver has to respond.")
    ] = 10


@dataclass(frozen=True)
class RetentionOptions:
    title: ClassVar[str] = "Limits"

    retention_days: Annotated[
        float, Option(min=0, help="How long results, files and the delivery log are kept.")
    ] = 30


@dataclass(frozen=True)
class ScalingOptions:
    title: ClassVar[str] = "Autoscaling"

    latency_target: Annotated[
        list[str] | None,
        Option(
            metavar="PRIORITY=SECONDS",
            help="The target time from submit to result, for jobs outside batches. Repeatable.",
            show_default=" ".join(f"{p.label}={seconds:g}" for p, seconds in TARGETS.items()),
        ),
    ] = None
    min_workers: Annotated[
        int, Option(min=0, help="The lower bound on each model's desired workers.")
    ] = ScalingConfig.min_workers
    max_workers: Annotated[
        int, Option(min=1, help="The upper bound on each model's desired workers.")
    ] = ScalingConfig.max_workers
    cold_start_seconds: Annotated[
        int, Option(min=0, max=86_400, help="How long a new worker takes to start its first job.")
    ] = int(ScalingConfig.cold_start_seconds)
    scale_down_seconds: Annotated[
        int, Option(min=0, max=86_400, help="How long a worker stays desired after the need ends.")
    ] = int(ScalingConfig.scale_down_seconds)

    def config(self) -> ScalingConfig:
        if self.min_workers > self.max_workers:
            raise ConfigurationError("--min-workers is more than --max-workers")
        return ScalingConfig(
            min_workers=self.min_workers,
            max_workers=self.max_workers,
            cold_start_seconds=self.cold_start_seconds,
            scale_down_seconds=self.scale_down_seconds,
            targets=TARGETS | dict(map(_parse_latency_target, self.latency_target or ())),
        )


def _parse_latency_target(text: str) -> tuple[Priority, float]:
    name, _, number = text.partition("=")
    with contextlib.suppress(KeyError, ValueError):
        if 0 < (seconds := float(number)) < math.inf:
            return Priority.named(name), seconds
    raise ConfigurationError(f"--latency-target should be like normal=300, not {text!r}")


@dataclass(frozen=True)
class LoggingOptions:
    title: ClassVar[str] = "Logs and probes"

    log_format: Annotated[
        Literal["text", "json"], Option(help="json writes one object on each line.")
    ] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning"],
        Option(help="debug also logs the start of each job, and the end of each job in a batch."),
    ] = "info"

    def apply(self) -> None:
        os.environ.update(HEADRACE_LOG_FORMAT=self.log_format, HEADRACE_LOG_LEVEL=self.log_level)
        log_to_stderr(*PACKAGES)


@dataclass(frozen=True)
class ProbeOptions:
    title: ClassVar[str] = "Logs and probes"

    health_host: Annotated[str, Option(help="The address of --health-port.")] = "127.0.0.1"
    health_port: Annotated[
        int | None, Option(min=1, max=65535, help="Answer /healthz and /readyz on this port.")
    ] = None


@dataclass(frozen=True)
class RunOptions:
    """The options that say where `run` and `map` do their work, and on which model."""

    title: ClassVar[str] = "Where it runs"

    model: Annotated[
        list[str] | None,
        Option(
            help="The model for every request: as for serve, or a name that --url serves. "
            "If run gets several, each line chooses one by its name."
        ),
    ] = None
    url: Annotated[str | None, Option(help="A service to run on, instead of this machine.")] = None
    api_key: Annotated[str | None, Option(help="The API key to send to --url.")] = None
    data_dir: Annotated[
        Path | None,
        Option(help="The folder of the run's database.", show_default="beside the output"),
    ] = None

    @property
    def models(self) -> list[str]:
        return rejoin_model_variable(list(filter(None, self.model or ())))

    @property
    def only_model(self) -> str | None:
        """The model for every request, if one was given. Only a local `run` takes several."""
        if len(models := self.models) > 1:
            raise ConfigurationError("Give --model once. Only `run` without --url takes several")
        return models[0] if models else None
