"""The quota that an operator sets for a tenant."""

from collections.abc import Mapping
from dataclasses import dataclass

from jobs.model.errors import Refusal
from jobs.model.job import Priority


@dataclass(frozen=True, kw_only=True)
class TenantQuota:
    weight: float = 1
    max_running: int | None = None
    # On each model, this many of the tenant's jobs may preempt normal- and low-priority work. The
    # slots are not held empty: other tenants use them in the meantime.
    reserved_slots: int = 0
    requests_per_minute: float | None = None
    max_priority: Priority = Priority.HIGH

    def priority(self, asked: str | None, default: Priority) -> Priority:
        """Return the requested priority, or the default capped at `max_priority`.

        An explicit request for a priority above `max_priority` is refused.
        """
        if asked is None:
            return max(default, self.max_priority)
        if (priority := Priority.named(asked)) < self.max_priority:
            raise Refusal(
                f"This key may use no priority above {self.max_priority.label}.",
                code="priority_not_allowed",
                param="priority",
                status=403,
            )
        return priority


DEFAULT_QUOTA = TenantQuota()


def overbooking(quotas: Mapping[str, TenantQuota], model: str, slots: int) -> str | None:
    """Return a warning if the model has workers, but fewer slots than tenants have reserved."""
    reserved = sum(quota.reserved_slots for quota in quotas.values())
    if not 0 < slots < reserved:
        return None
    return f"{reserved} slots are reserved, and the workers of {model} have {slots}"
