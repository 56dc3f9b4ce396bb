"""Compares the models behind each route, and takes back a guarded canary that is clearly worse."""

import logging
from collections.abc import Container, Iterable, Iterator

import sqlalchemy as sa

from jobs.db.tables.fleet import routes
from jobs.metrics.journal import EndedJob
from jobs.model.job import Status
from jobs.model.usage import Usage
from jobs.policies.canary import Sample, VersionStats, why_worse
from jobs.queue.routes import ALL_ROUTES, Route
from jobs.webhooks.outbox import WebhookEvent, enqueue

log = logging.getLogger(__name__)

# A canary with no worker has no results to compare. It is taken back once a job waits this long.
STRANDED_SECONDS = 120
STRANDED = f"It has no worker, and its jobs have waited for over {STRANDED_SECONDS} seconds."
LOCK_ROUTES = ALL_ROUTES.with_for_update()


def add_to_routes(connection: sa.Connection, ended: Iterable[tuple[float, EndedJob]]) -> None:
    """Count jobs, each given with the time of its end, for the routes that chose their models."""
    if not (routed := [(at, job) for at, job in ended if job.route]):
        return
    for route in map(Route.read, connection.execute(LOCK_ROUTES).all()):
        own = [job for at, job in routed if job.route == route.name and at >= route.changed_at]
        for job in own:
            if job.model not in route.stats:
                route.stats[job.model] = VersionStats()
            _count(route.stats[job.model].all_jobs, job)
            if job.is_single:
                _count(route.stats[job.model].single_jobs, job)
        if own:
            stats = {model: each.model_dump(mode="json") for model, each in route.stats.items()}
            connection.execute(routes.update().filter_by(name=route.name).values(stats=stats))


def guard_routes(connection: sa.Connection, stranded: Container[str]) -> None:
    """Give each bad canary's share to its baseline. `stranded` models have no worker."""
    for route in map(Route.read, connection.execute(LOCK_ROUTES.where(routes.c.guard)).all()):
        for model, reason in list(_bad_canaries(route, stranded)):
            log.warning("The route %s has taken back %s. %s", route.name, model, reason)
            route.shares[route.baseline] += route.shares.pop(model)
            route.rollbacks.append({"model": model, "reason": reason, "at": route.as_of})
            update = routes.update().filter_by(name=route.name)
            connection.execute(update.values(shares=route.shares, rollbacks=route.rollbacks))
            event = WebhookEvent(route.tenant, "route.rolled_back", route.name, route.webhook_url)
            enqueue(connection, [event])


def _bad_canaries(route: Route, stranded: Container[str]) -> Iterator[tuple[str, str]]:
    baseline, *canaries = route.shares
    samples = {model: route.stats.get(model, VersionStats()).single_jobs for model in route.shares}
    for model in canaries:
        has_more_load = route.shares[model] > route.shares[baseline]
        if model in stranded and baseline not in stranded:
            yield model, STRANDED
        elif reason := why_worse(samples[model], samples[baseline], has_more_load=has_more_load):
            yield model, reason


def _count(sample: Sample, job: EndedJob) -> None:
    sample.failed += job.status in (Status.FAILED, Status.EXPIRED)
    if job.status == Status.COMPLETED:
        sample.completed += 1
        sample.cut_off += job.is_cut_off
        # A job that the response cache has answered never started, and has no running time.
        if job.seconds_queued is not None:
            sample.latencies.add(seconds := job.seconds - job.seconds_queued)
            sample.seconds += seconds
            sample.output_tokens += Usage(*job.usage).answer
