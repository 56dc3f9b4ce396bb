// A route sends shares of one name's jobs to several models. These views compare those models and set the shares.

import { addressOf } from "./address.js";
import { actions, anchor, button, card, hint, node, table, warning } from "./dom.js";
import { duration, number, percent, time } from "./format.js";
import { checkbox, field, form, input, select } from "./forms.js";
import { path } from "./session.js";

// The name of each share's field is this prefix and then the model's name.
const SHARE = "share of ";

export async function routeDetails(session, { id }) {
  const [route, models] = await Promise.all([session.get(path`v1/routes/${id}`), session.get("v1/models")]);
  return [
    card(`Route ${route.id}`, comparison(route)),
    card("Shares", routeForm(models.data, route)),
    card("Remove", hint("Jobs that the route has already sent to a model stay there."),
      actions(button("Remove this route", "removeRoute", route.id))),
  ];
}

export function routeCard(route) {
  return card(`Route ${route.id}`, comparison(route),
    actions(anchor("Change or remove", addressOf("routes", route.id))));
}

export function sharesText(shares) {
  const total = Object.values(shares).reduce((sum, share) => sum + share, 0);
  return Object.entries(shares).map(([model, share]) => `${percent(share / total)} to ${model}`).join(", ");
}

function comparison(route) {
  const withShare = (count, total) => (count ? `${number(count)} (${percent(count / total)})` : "0");
  const columns = {
    Version: ({ model }) => [
      anchor(model, addressOf("models", model)),
      model === route.baseline && node("span", { class: "hint" }, " baseline"),
    ],
    Share: (version) => percent(version.share),
    Completed: (version) => number(version.completed),
    Failed: ({ failed, completed }) => withShare(failed, completed + failed),
    "Cut off": (version) => withShare(version.cut_off, version.completed),
    "Median run time": (version) => duration(version.p50_seconds),
    "95th percentile": (version) => duration(version.p95_seconds),
    "Jobs a second": (version) => number(version.jobs_per_second),
    "Tokens a second": (version) => number(version.tokens_per_second),
  };
  return [
    table(route.versions, columns, "It has no versions.", (version) => version.model),
    hint(`The guard is ${route.guard ? "on" : "off"}. The shares last changed at ${time(route.changed_at)}.`),
    route.rollbacks.map(({ model, reason, at }) => warning(`The guard took back ${model} at ${time(at)}. ${reason}`)),
  ];
}

// Without a `route`, the form makes a new one.
export function routeForm(models, route = null) {
  const shares = new Map(Object.entries(route?.shares ?? {}));
  const open = models.filter((model) => model.state === "open" && !model.shares).map(({ id }) => id);
  const names = [...new Set([...open, ...shares.keys()])];
  const shareField = (name) =>
    field(`Share of ${name}`, input(SHARE + name, { type: "number", min: 0, step: "any", value: shares.get(name) }));
  return form(route ? "Save" : "Create route", ["saveRoute", route?.id],
    !route && field("Name", input("name", { required: true }), "wide"),
    field("Baseline", select("baseline", names, route?.baseline)),
    field("Webhook for rollbacks", input("webhook", { type: "url", value: route?.webhook_url }), "wide"),
    node("div", { class: "shares" }, names.map(shareField)),
    checkbox("Guard: give a clearly worse model's share back to the baseline", "guard", !!route?.guard));
}

export async function saveRoute({ session, values }, existingName) {
  const name = existingName ?? values.name.trim();
  const shares = Object.entries(values)
    .filter(([fieldName, share]) => fieldName.startsWith(SHARE) && Number(share) > 0)
    .map(([fieldName, share]) => [fieldName.slice(SHARE.length), Number(share)])
    .sort(([a], [b]) => (b === values.baseline) - (a === values.baseline));
  if (!existingName && (await session.get("v1/routes")).data.some(({ id }) => id === name)) {
    throw new Error(`The route ${name} exists already. Open it to change its shares.`);
  }
  if (shares.length === 0) throw new Error("Give at least one model a share.");
  if (shares.length > 1 && shares[0][0] !== values.baseline) throw new Error("Give the baseline a share.");
  // The first share is the baseline's. The text is built by hand, because an object puts keys like "2" first.
  const sharesJson = shares.map(([model, share]) => `${JSON.stringify(model)}:${share}`).join();
  const others = JSON.stringify({ name, guard: !!values.guard, webhook_url: values.webhook });
  await session.post("v1/routes", `{"shares":{${sharesJson}},${others.slice(1)}`);
  return { goTo: !existingName && addressOf("routes", name), notice: `Saved the route ${name}.` };
}
