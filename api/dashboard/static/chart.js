// A line for each series, over the time that the page has been open.

import { duration, node } from "./dom.js";

const LONGEST_SPAN = 600, SHORTEST_SPAN = 60; // seconds

export class Chart {
  #series = new Map();
  #now = 0;

  constructor(format) {
    this.format = format;
  }

  note(now, values) {
    if (now === this.#now) return;
    this.#now = now;
    for (const [name, value] of values) {
      this.#series.set(name, [...(this.#series.get(name) ?? []), [now, value]]);
    }
    for (const [name, points] of this.#series) {
      const kept = points.filter(([at]) => at >= now - LONGEST_SPAN);
      if (kept.length) this.#series.set(name, kept);
      else this.#series.delete(name);
    }
  }

  draw(ifEmpty) {
    const series = [...this.#series], all = series.flatMap(([, points]) => points);
    const span = Math.max(SHORTEST_SPAN, ...all.map(([at]) => this.#now - at));
    const top = roundUp(Math.max(0, ...all.map(([, value]) => value)));
    const spot = ([at, value]) => `${100 - (100 * (this.#now - at)) / span},${100 - (100 * value) / top}`;
    const colour = (index) => ({ class: `series-${index % 4}` });
    const legend = series.map(([name, points], index) =>
      node("span", colour(index), `${name}: ${this.format(points.at(-1)[1])}`));
    // The first point comes twice, so that a lone one shows as a dot.
    const lines = series.map(([, points], index) =>
      node("polyline", { ...colour(index), points: [points[0], ...points].map(spot).join(" ") }));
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
