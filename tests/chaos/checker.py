"""Checks after a chaos trial that no job or batch was lost, duplicated, stuck or corrupted."""

from collections import Counter, defaultdict

from tests.chaos.user import BODIES
from tests.support.api_client import text_of

# These faults may pass without effect. Among this many of a kind, at least one must have had it.
EFFECTS = {
    "fill disk": "full disks that held up a write",
    "supersede worker": "superseded workers that had a rival",
}
ENOUGH_TRIES = 4
USAGE_COUNTS = ("jobs", "input_tokens", "cached_tokens", "output_tokens")


class Checker:
    def __init__(self, user):
        self._user = user
        self._texts = {}
        self.problems = defaultdict(list)
        self.counts = Counter()
        self._usage = Counter()

    def check(self, events):
        user = self._user
        for accepted, path, check_one in (
            (user.jobs, "/v1/jobs", self._check_single_job),
            (user.batches, "/v1/batches", self._check_batch),
        ):
            found = {item["id"]: item for item in user.each(path)}
            for item_id in found.keys() | accepted.keys():
                self._expect(item_id in found, "lost", item_id)
                self._expect(item_id in accepted, "created twice", item_id)
                if item_id not in found or item_id not in accepted:
                    continue
                if item_id not in user.first_seen:
                    self.problems["stuck"].append(item_id)
                    continue
                item, kinds = found[item_id], [event["type"] for event in events[item_id]]
                self._expect(item == user.first_seen[item_id], "changed", item_id)
                self._expect(kinds == [f"{item['object']}.{item['status']}"], "webhook", item_id)
                check_one(item, accepted[item_id])
        self._check_usage()
        return self

    def _check_usage(self):
        reported = Counter()
        for row in self._user.get("/v1/usage")["data"]:
            reported.update({(row["model"], name): row[name] for name in USAGE_COUNTS})
        self.counts["tokens in usage"] = sum(
            n for (_, name), n in reported.items() if name in ("input_tokens", "output_tokens")
        )
        self._expect(reported == self._usage, "daily usage", (reported, self._usage))

    def check_totals(self, schedule, submitted, hits, effective):
        """Check that every job was checked, and that the faults put the service to the test."""
        self.counts.update({"submitted": submitted, "faults that met running jobs": hits})
        ended = self.counts["completed"] + self.counts["cancelled"]
        self._expect(ended == submitted, "counts", f"{ended} of {submitted} jobs ended")
        self._expect(hits == len(schedule), "met no running job", f"{len(schedule) - hits} faults")
        for fault, effect in EFFECTS.items():
            self.counts[effect] = effective[fault]
            is_tested = effective[fault] or schedule.count(fault) < ENOUGH_TRIES
            self._expect(is_tested, "had no effect", fault)

    def _check_single_job(self, job, number):
        self._check_job(job, number, may_be_cancelled=job["id"] in self._user.cancelled)

    def _check_job(self, job, number, may_be_cancelled):
        self.counts[job["status"]] += 1
        self.counts["run again"] += job["attempts"] > 1
        if job["status"] != "completed":
            is_fine = job["status"] == "cancelled" and may_be_cancelled
            self._expect(is_fine, "did not complete", (job["id"], job["error"]))
            return
        result, text = job["result"], text_of(job)
        usage = result["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        counts = 1, usage["prompt_tokens"], cached, usage["completion_tokens"]
        self._usage.update(
            {(job["model"], n): c for n, c in zip(USAGE_COUNTS, counts, strict=True)}
        )
        if result.get("is_upstream"):
            self.counts["answered upstream"] += 1
        self._expect(result["attempt"] == job["attempts"], "from a stale attempt", job["id"])
        self._expect(self._texts.setdefault(number, text) == text, "another text", job["id"])
        is_counted_once = usage["completion_tokens"] == BODIES[number]["max_tokens"]
        self._expect(is_counted_once, "usage", job["id"])

    def _check_batch(self, batch, numbers):
        user, batch_id = self._user, batch["id"]
        causes = [error["code"] for error in (batch["errors"] or {"data": []})["data"]]
        if causes == ["disk_full"] and batch_id in user.cancelled:
            # The user cancelled the batch while its validation waited for room, so it has no lines.
            self.counts["cancelled"] += len(numbers)
            return
        output, errors = (user.lines_of(batch[f"{name}_file_id"]) for name in ("output", "error"))
        counts = {"total": len(numbers), "completed": len(output), "failed": len(errors)}
        custom_ids = sorted(line["custom_id"] for line in output + errors)
        tokens = sum(BODIES[numbers[line["custom_id"]]]["max_tokens"] for line in output)
        self._expect(custom_ids == list(range(len(numbers))), "lost", batch_id)
        self._expect(batch["request_counts"] == counts, "counts", batch_id)
        self._expect(batch["usage"]["output_tokens"] == tokens, "usage", batch_id)
        for line in output + errors:
            self._expect(line == user.first_seen.get(line["id"]), "changed", line["id"])
        lines = list(user.each("/v1/jobs", batch_id=batch_id))
        if len(lines) != len(numbers):
            self.problems["counts"].append(f"{batch_id} lists {len(lines)} of {len(numbers)} lines")
            return
        for job, number in zip(lines, reversed(numbers), strict=True):
            self._check_job(job, number, may_be_cancelled=batch_id in user.cancelled)

    def _expect(self, condition, problem, subject):
        if not condition:
            self.problems[problem].append(subject)
