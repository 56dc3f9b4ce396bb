// A line chart of the service's stored history. A line breaks wherever the history has no value.

import { hint, node } from "./dom.js";
import { timeOfDay } from "./format.js";

const COLOURS = 8;
// With a long backlog, the service records its figures only every 30 seconds.
const CURRENT_SECONDS = 35;

// `period` has the chart's `start` and `end`, and the `step` between points, in seconds. Each series has a `name`, and
// `points` that are pairs of a time and a value, oldest first.
export function chart(period, series, format, ifEmpty) {
  const { start, end, step } = period;
  const highest = series.flatMap(({ points }) => points).reduce((most, [, value]) => Math.max(most, value), 0);
  const top = roundUp(highest);
  const coordinates = ([at, value]) =>
    [Math.max(0, (at - start) / (end - start)), 1 - value / top].map((share) => (100 * share).toFixed(2)).join();
  // The colour follows the index, so a series that is empty here keeps the others' colours the same in every chart.
  const drawn = series
    .map((each, index) => ({ ...each, style: { class: `series-${index % COLOURS}` } }))
    .filter(({ points }) => points.length > 0);
  // The first point is repeated, so that a run of a single point shows as a dot.
  const lines = drawn.map(({ points, style }) => unbrokenRuns(points, step).map((run) =>
    node("polyline", { ...style, "data-dot": run.length === 1, points: [run[0], ...run].map(coordinates).join(" ") })));
  const legend = drawn.map(({ name, points, style }) => {
    const [at, value] = points.at(-1), isCurrent = end - (at + step) <= CURRENT_SECONDS;
    return node("span", style, `${name}: ${isCurrent ? format(value) : `no data since ${timeOfDay(at)}`}`);
  });
  const labels = (texts) => texts.map((text) => node("span", {}, text));
  return [
    node("div", { class: "plot" },
      node("div", { class: "axis up" }, labels([top, top / 2, 0].map(format))),
      node("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
        node("path", { d: "M0 0H100M0 50H100M0 100H100" }), lines),
      node("span", {}),
      node("div", { class: "axis" }, labels([timeOfDay(start), timeOfDay((start + end) / 2), "now"]))),
    node("div", { class: "legend" }, legend.length ? legend : hint(ifEmpty)),
  ];
}

function unbrokenRuns(points, step) {
  const runs = [];
  points.forEach((point, index) => {
    if (index === 0 || point[0] - points[index - 1][0] > 1.5 * step) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value);
}
