"""The commands that run the service: `serve` alone, or `api`, `worker` and `tasks` as a cluster."""

from typing import Annotated

import typer

from gpu_worker.runtime.upstream.source import parse_model, parse_models
from headrace.inference_options import InferenceOptions
from headrace.option_groups import with_option_groups
from headrace.options import (
    DEFAULT_MODEL,
    AuthOptions,
    HttpOptions,
    LimitOptions,
    LoggingOptions,
    OrderingOptions,
    ProbeOptions,
    QueueOptions,
    RecoveryOptions,
    RetentionOptions,
    ScalingOptions,
    StorageOptions,
    WebhookOptions,
    rejoin_model_variable,
)
from headrace.sockets import listen

MODEL_HELP = (
    "[NAME=]SOURCE[@REVISION], where SOURCE is a Hugging Face name or a folder; "
    "or NAME=URL[#REMOTE], for a model on an OpenAI-compatible server."
)


@with_option_groups
def serve(
    http: HttpOptions,
    auth: AuthOptions,
    storage: StorageOptions,
    inference: InferenceOptions,
    queueing: QueueOptions,
    recovery: RecoveryOptions,
    webhooks: WebhookOptions,
    retention: RetentionOptions,
    limits: LimitOptions,
    ordering: OrderingOptions,
    scaling: ScalingOptions,
    logging: LoggingOptions,
    model: Annotated[list[str], typer.Option(help=f"{MODEL_HELP} Repeatable.")] = [DEFAULT_MODEL],  # noqa: B006
) -> None:
    """Run the whole service in one command.

    \b
    Examples:
      headrace serve --model HuggingFaceTB/SmolLM2-360M-Instruct --port 8000
      headrace serve --model big=http://gpu1:8000/v1
    """
    from headrace.engines import start_engines

    logging.apply()
    sources = parse_models(model)
    listener = listen(http.host, http.port)
    with start_engines(sources, inference) as engines:
        from headrace.process import Process

        process = Process(storage, queueing, recovery)
        process.start_standalone([source.name for source in sources])
        process.add_api(listener, auth, webhooks, limits, sources, ordering.order)
        process.add_tasks(retention, webhooks, limits, scaling.config())
        process.add_workers(sources, inference, engines)
        process.run()


@with_option_groups
def api(
    http: HttpOptions,
    auth: AuthOptions,
    storage: StorageOptions,
    queueing: QueueOptions,
    webhooks: WebhookOptions,
    limits: LimitOptions,
    ordering: OrderingOptions,
    logging: LoggingOptions,
    model: Annotated[
        list[str], typer.Option(help="A model to accept jobs for before a worker serves it.")
    ] = [],  # noqa: B006
) -> None:
    """Run a cluster's HTTP server.

    \b
    Example:
      headrace api --database-url postgresql://db/headrace --broker-url redis://broker
    """
    from headrace.process import Process

    logging.apply()
    listener = listen(http.host, http.port)
    process = Process(storage, queueing)
    # The API can start without the broker, because accepting a job needs only the database.
    process.join_cluster(needs_broker=False)
    sources = [parse_model(text) for text in model]
    process.add_api(listener, auth, webhooks, limits, sources, ordering.order)
    process.run()


@with_option_groups
def worker(
    storage: StorageOptions,
    queueing: QueueOptions,
    inference: InferenceOptions,
    recovery: RecoveryOptions,
    probes: ProbeOptions,
    logging: LoggingOptions,
    model: Annotated[list[str], typer.Option(help=f"{MODEL_HELP} Repeatable.")],
) -> None:
    """Run one of a cluster's workers.

    \b
    Example:
      headrace worker --model ./model --database-url postgresql://db/headrace --broker-url redis://broker
    """
    from headrace.engines import start_engines

    logging.apply()
    sources = parse_models(rejoin_model_variable(model))
    with start_engines(sources, inference, on_every_device=False) as engines:
        from headrace.process import Process

        process = Process(storage, queueing, recovery)
        process.join_cluster()
        process.add_probes(probes)
        process.add_workers(sources, inference, engines)
        process.run()


@with_option_groups
def tasks(
    storage: StorageOptions,
    queueing: QueueOptions,
    probes: ProbeOptions,
    webhooks: WebhookOptions,
    retention: RetentionOptions,
    limits: LimitOptions,
    scaling: ScalingOptions,
    logging: LoggingOptions,
) -> None:
    """Run a cluster's dispatcher, monitor and background tasks (batches, webhooks, retention).

    \b
    Example:
      headrace tasks --database-url postgresql://db/headrace --broker-url redis://broker
    """
    from headrace.process import Process

    logging.apply()
    process = Process(storage, queueing)
    process.join_cluster()
    process.add_probes(probes)
    process.add_tasks(retention, webhooks, limits, scaling.config())
    process.run()
