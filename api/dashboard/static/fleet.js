// The operator's view: the history of throughput and latency, the queues and the workers.

import { addressOf } from "./address.js";
import { chart } from "./chart.js";
import { actions, anchor, card, digest, hint, node, pair, status, table, toggle, waitReason } from "./dom.js";
import { duration, number, percent, shortId } from "./format.js";

const STALE_SECONDS = 120;
// Figures reach the history a few seconds late, so a step this young would make every line end in a false drop.
const SETTLING_SECONDS = 10;
const MIN_STEPS = 12;
const SPAN_SECONDS = { hour: 3600, day: 86_400 };
const PRIORITIES = ["high", "normal", "low"];

export async function fleet(session, { filters }) {
  const span = filters.span === "day" ? "day" : "hour";
  const [queues, workers, history] = await Promise.all([
    session.get("v1/queues"),
    session.get("v1/workers"),
    session.get("v1/history", { span }),
  ]);
  const isStale = session.now - queues.as_of > STALE_SECONDS;
  return [
    isStale && node("p", { class: "error" }, "These figures are not current. Is headrace tasks running?"),
    node("div", { class: "spans" }, Object.keys(SPAN_SECONDS).map((name) =>
      node("a", { href: addressOf("fleet", null, { span: name }), "aria-current": name === span }, `Last ${name}`))),
    charts(history, SPAN_SECONDS[span]),
    card("Queues",
      table(queues.data, QUEUES, "No model is known. Start a worker.", (each) => `${each.priority} ${each.model}`)),
    card("Workers",
      table(workers.data, WORKERS, "No worker is alive. Jobs wait until one starts."),
      queues.models.map((each) => hint(`${each.model}: ${each.workers} alive, ${each.desired_workers} desired`))),
  ];
}

function charts({ data, as_of: end, step_seconds: step }, seconds) {
  // The charts begin with the oldest figure, so that those of a new service are not squeezed into a corner.
  const start = Math.min(data[0]?.at ?? end - seconds, end - MIN_STEPS * step), period = { start, end, step };
  const isUnsettled = data.at(-1)?.at > end - SETTLING_SECONDS && data.at(-2)?.at === data.at(-1).at - step;
  const steps = isUnsettled ? data.slice(0, -1) : data;
  const models = [...new Set(steps.flatMap((each) => Object.keys(each.models)))].sort();
  const series = (names, group, figure) => names.map((name) => ({
    name,
    points: steps.map((each) => [each.at, each[group][name]?.[figure]]).filter(([, value]) => Number.isFinite(value)),
  }));
  const byModel = (figure) => chart(period, series(models, "models", figure), number, "Nothing was recorded.");
  return pair(
    card("Tokens computed a second", byModel("tokens_per_second")),
    card("From submit to result, 95th percentile",
      chart(period, series(PRIORITIES, "latency", "p95_seconds"), duration, "No job completed in this time.")),
    card("Waiting jobs", byModel("depth")),
    card(`Failed jobs in each ${duration(step)}`, byModel("failed")));
}

const modelLink = ({ model }) => anchor(model, addressOf("models", model));

const QUEUES = {
  Model: modelLink,
  Priority: (queue) => queue.priority,
  State: (queue) => (queue.paused ? status("paused") : waitReason(queue) ?? status("open")),
  Waiting: (queue) => number(queue.depth),
  Running: (queue) => number(queue.running),
  Oldest: (queue) => (queue.depth ? duration(queue.oldest_seconds) : ""),
  "Jobs a second": (queue) => number(queue.drain_rate),
  "Median time": (queue) => duration(queue.p50_seconds),
  "": ({ model, priority, paused }) =>
    actions(toggle("pause", paused ? "Resume" : "Pause", "setQueuePaused", { model, priority }, !paused)),
};

const WORKERS = {
  Worker: (worker) => node("span", { class: "id", title: worker.id }, shortId(worker.id)),
  Model: modelLink,
  Source: (worker) => worker.source,
  Revision: (worker) => digest(worker.revision),
  Weights: (worker) => digest(worker.fingerprint),
  "Running jobs": (worker) => worker.unready_reason ?? `${worker.running} of ${worker.slots}`,
  "KV cache": (worker) => percent(worker.kv_use),
};
