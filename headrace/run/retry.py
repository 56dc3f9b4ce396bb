"""Runs the cut-off and failed lines of a finished `headrace run` again, for `--retry-max-tokens`.

A finished run leaves only its output, so the lines are found by reading that beside the input.
They run as a new batch, whose results then replace theirs in the output.
"""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import IO, NamedTuple

from headrace.run.lines import ResultLine, request_line
from jobs.ingest.parser import BatchLine
from jobs.model.cut_off import only_scores, reached_limit, with_larger_limit
from jobs.model.errors import ConfigurationError
from jobs.model.job import Json
from jobs.model.strict_json import to_json


class OutputLine(NamedTuple):
    text: bytes
    custom_id: str  # As in `BatchLine`, this is JSON text.
    result: Json | None  # A line that failed has no result.


def write_retry_input(
    lines: Iterable[BatchLine], endpoint: str, output: Path, limit: int, target: IO[bytes]
) -> int:
    """Write the requests whose lines in `output` failed or were cut off. Return their number."""
    count = 0
    for line, earlier in zip_longest(lines, _read_output(output)):
        if line is None or earlier is None or line.custom_id != earlier.custom_id:
            raise ConfigurationError(
                f"{output} is not the output of this input, because their custom_ids differ"
            )
        if earlier.result is None:
            body = line.body
        elif reached_limit(earlier.result) and not only_scores(endpoint, line.body):
            body = with_larger_limit(endpoint, line.body, limit, earlier.result)
        else:
            continue
        target.write(request_line(line.custom_id, body))
        count += 1
    return count


def merge_results(output: Path, retried: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines of `output`, with the retried ones replaced. Both are in input order.

    A cut-off answer is kept if its retry failed.
    """
    news = map(_parse, retried)
    new = next(news, None)
    for earlier in _read_output(output):
        if new is None or new.custom_id != earlier.custom_id:
            yield earlier.text
        else:
            yield earlier.text if earlier.result and not new.result else new.text
            new = next(news, None)
    if new is not None:
        raise ConfigurationError(f"{output} has changed since the retry began")


def fingerprints_in(output: Path) -> list[Json]:
    """List the weights behind an output's answers as a batch does, whichever runs wrote them."""
    results = (line.result for line in _read_output(output) if line.result)
    found = {
        (str(r.get("model")), str(fp)): None for r in results if (fp := r.get("system_fingerprint"))
    }
    return [{"model": model, "fingerprint": fingerprint} for model, fingerprint in found]


def _read_output(output: Path) -> Iterator[OutputLine]:
    with output.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                yield _parse(text)
            except (ValueError, TypeError, KeyError, RecursionError):
                message = f"Line {number} of {output} is not a result that `headrace run` wrote"
                raise ConfigurationError(message) from None


def _parse(text: bytes) -> OutputLine:
    line = ResultLine.parse(text)
    return OutputLine(text, to_json(line.custom_id), line.result)
