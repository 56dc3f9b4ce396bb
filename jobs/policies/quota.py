"""What an operator allows a tenant."""

from collections.abc import Mapping
from dataclasses import dataclass

from jobs.model.errors import Refusal
from jobs.model.job import Priority


@dataclass(frozen=True, kw_only=True)
class TenantQuota:
    weight: float = 1
    max_running: int | None = None
    reserved_slots: int = 0  # on each model
    requests_per_minute: float | None = None
    max_priority: Priority = Priority.HIGH

    def priority(self, asked: str | None, default: Priority) -> Priority:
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


def overbooking(quota: Mapping[str, TenantQuota], model: str, slots: int) -> str | None:
    """A warning, if more slots are reserved than a model's workers have."""
    reserved = sum(tenant.reserved_slots for tenant in quota.values())
    if not 0 < slots < reserved:
        return None
    return f"{reserved} slots are reserved, and the workers of {model} have {slots}"
