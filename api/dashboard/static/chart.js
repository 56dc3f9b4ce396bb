// A line chart of the values that the open dashboard has received in the last ten minutes.

import { duration, node } from "./dom.js";

const MAX_SPAN_SECONDS = 600, MIN_SPAN_SECONDS = 60;

export class Chart {
  #series = new Map();
  #now = 0;

  constructor(format) {
    this.format = format;
  }

  record(now, values) {
    if (now === this.#now) return;
    this.#now = now;
    for (const [name, value] of values) {
      this.#series.set(name, [...(this.#series.get(name) ?? []), [now, value]]);
    }
    for (const [name, points] of this.#series) {
      const kept = points.filter(([at]) => at >= now - MAX_SPAN_SECONDS);
      if (kept.length) this.#series.set(name, kept);
      else this.#series.delete(name);
    }
  }

  draw(ifEmpty) {
    const series = [...this.#series], all = series.flatMap(([, points]) => points);
    const span = Math.max(MIN_SPAN_SECONDS, ...all.map(([at]) => this.#now - at));
    const top = roundUp(Math.max(0, ...all.map(([, value]) => value)));
    const coordinates = ([at, value]) => `${100 - (100 * (this.#now - at)) / span},${100 - (100 * value) / top}`;
    const colour = (index) => ({ class: `series-${index % 4}` });
    const legend = series.map(([name, points], index) =>
      node("span", colour(index), `${name}: ${this.format(points.at(-1)[1])}`));
    // The first point is repeated, so that a series with a single point shows as a dot.
    const lines = series.map(([, points], index) =>
      node("polyline", { ...colour(index), points: [points[0], ...points].map(coordinates).join(" ") }));
    const labels = (texts) => texts.map((text) => node("span", {}, text));
    return [
      node("div", { class: "plot" },
        node("div", { class: "axis up" }, labels([top, top / 2, 0].map(this.format))),
        node("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
          node("path", { d: "M0 0H100M0 50H100M0 100H100" }), lines),
        node("span", {}),
        node("div", { class: "axis" }, labels([`${duration(span)} ago`, "now"]))),
      node("div", { class: "legend" }, legend.length ? legend : node("span", { class: "hint" }, ifEmpty)),
    ];
  }
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value);
}
