// The view of jobs and tokens by tenant, model and day. The service decides whose usage a key may see.

import { card, hint, table } from "./dom.js";
import { number } from "./format.js";
import { field, filterForm, input } from "./forms.js";

const DEFAULT_DAYS = 30;
const FIGURES = {
  Jobs: "jobs",
  "Input tokens": "input_tokens",
  "Cached tokens": "cached_tokens",
  "Output tokens": "output_tokens",
};

export async function usage(session, { filters }) {
  const { until, tenant, model } = filters;
  const lastDay = Date.parse(until) / 1000 || session.now;
  const since = filters.since ?? new Date(1000 * (lastDay - (DEFAULT_DAYS - 1) * 86_400)).toISOString().slice(0, 10);
  const { data: days } = await session.get("v1/usage", { since, until, tenant, model });
  const columns = {
    Tenant: (row) => row.tenant,
    Model: (row) => row.model,
    ...Object.fromEntries(Object.entries(FIGURES).map(([label, name]) => [label, (row) => number(row[name])])),
  };
  const newestFirst = days.toSorted((a, b) => b.day.localeCompare(a.day));
  return [
    card("Usage",
      filterForm(
        field("From", input("since", { type: "date", value: filters.since })),
        field("To", input("until", { type: "date", value: until })),
        session.viewer.is_admin && field("Tenant", input("tenant", { type: "search", value: tenant })),
        field("Model", input("model", { type: "search", value: model }), "wide")),
      table(totalsOf(days), columns, "Nothing was used in this time."),
      hint(`These are the totals from ${since} to ${until ?? "today"}. Days are in UTC.`)),
    days.length > 0 && card("By day", table(newestFirst, { Day: (row) => row.day, ...columns }, "")),
  ];
}

function totalsOf(days) {
  const totals = new Map();
  for (const { tenant, model, ...day } of days) {
    const key = JSON.stringify([tenant, model]), total = totals.get(key) ?? { tenant, model };
    for (const name of Object.values(FIGURES)) total[name] = (total[name] ?? 0) + day[name];
    totals.set(key, total);
  }
  return [...totals.values()];
}
