"""Formats the backlog benchmark's results as a table and as a plot."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

HEADRACE, FLOOR = "Headrace", "The floor"

Seconds = dict[str, dict[str, float]]  # Times are keyed by engine name and then by workload.


def read_results(file: Path) -> Seconds:
    """Read a JSONL file of runs, and return each engine's median time per workload.

    Lines printed by `benchmarks.engine` are skipped, since they time Headrace without its service.
    """
    runs = defaultdict[tuple[str, str], list[float]](list)
    with file.open("rb") as lines:
        for result in map(json.loads, filter(bytes.strip, lines)):
            if result.get("benchmark") != "engine":
                runs[result.get("peer", HEADRACE), result["workload"]].append(result["seconds"])
    medians: Seconds = {}
    for (name, workload), seconds in runs.items():
        medians.setdefault(name, {})[workload] = statistics.median(seconds)
    return medians


def table(seconds: Seconds) -> str:
    """Return a Markdown table of the times, with each time's ratio to Headrace's in brackets."""
    headrace = seconds[HEADRACE]
    rows = [["Seconds", *(f"`{workload}`" for workload in headrace)], ["---"] * (1 + len(headrace))]
    for name, times in seconds.items():
        cells = {
            w: f"{time:.3g}" + ("" if name == HEADRACE else f" ({time / headrace[w]:.2f})")
            for w, time in times.items()
            if w in headrace
        }
        rows.append([name, *(cells.get(workload, "") for workload in headrace)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(seconds: Seconds, file: Path) -> None:
    from matplotlib.figure import Figure

    workloads, names = list(seconds[HEADRACE]), [name for name in seconds if name != FLOOR]
    figure = Figure(figsize=(2 + 2.2 * len(workloads), 1.2 + 0.3 * len(names)), layout="tight")
    (panels,) = figure.subplots(1, len(workloads), sharey=True, squeeze=False)
    colours = ["#1f6fb2" if name.startswith(HEADRACE) else "#a9b0b8" for name in names]
    for panel, workload in zip(panels, workloads, strict=True):
        times = [seconds[name].get(workload, 0) for name in names]
        bars = panel.barh(names, times, color=colours)
        panel.bar_label(bars, [f"{time:.3g}" if time else "" for time in times], padding=2)
        panel.axvline(seconds[FLOOR].get(workload, 0), color="black", linestyle=":")
        panel.set(title=workload, xlim=(0, 1.25 * max(times)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Seconds; shorter is better. The dotted line is the floor.", size="medium")
    figure.savefig(file, dpi=110)
