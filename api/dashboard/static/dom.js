// Builds the parts that the views share. A string always becomes a text node, and is never parsed as markup.

import { addressOf } from "./address.js";
import { shortId } from "./format.js";

const SVG_TAGS = new Set(["svg", "path", "polyline"]);

// Attributes and children that are null or false are left out, so a view can write `condition && node(…)`.
export function node(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => isGiven(child) && child !== ""));
  return element;
}

const isGiven = (value) => (value ?? false) !== false;

export const card = (title, ...content) =>
  node("section", { class: "card", "data-key": title }, node("h2", {}, title), content);
export const pair = (...cards) => node("div", { class: "pair" }, cards);
export const hint = (...content) => node("p", { class: "hint" }, content);
export const warning = (...content) => node("p", { class: "warning" }, content);
export const actions = (...buttons) => node("div", { class: "actions" }, buttons);
export const json = (value) => node("pre", {}, JSON.stringify(value, null, 2));
export const anchor = (text, href) => node("a", { href }, text);
export const oneLine = (text, tone = "") => text && node("div", { class: `one-line ${tone}`, title: text }, text);
// A fingerprint is shown whole, and a commit is shortened as Git does it.
export const digest = (text) =>
  text && node("span", { class: "id", title: text }, text.length > 20 ? text.slice(0, 10) : text);
export const waitReason = (item) => item.wait_reason && node("div", { class: "warn" }, item.wait_reason.message);

const TONES = {
  good: ["completed", "delivered", "open"],
  active: ["in_progress", "validating", "finalizing"],
  warn: ["paused", "expired", "pending", "dropped"],
  bad: ["failed"],
};

export function status(name, tone = Object.keys(TONES).find((each) => TONES[each].includes(name))) {
  return node("span", { class: `status ${tone ?? ""}` }, name.replace("_", " "));
}

// A button holds its handler's name (see actions.js) and arguments in an attribute. That attribute also identifies it
// to `patch`, so a button that has the focus never turns into one that does something else.
export const button = (label, action, ...args) =>
  node("button", { type: "button", "data-action": JSON.stringify([action, ...args]) }, label);

// A button and its opposite, such as Pause and Resume, share a key, so that the focus stays on it after a press.
export function toggle(key, ...labelAndAction) {
  const element = button(...labelAndAction);
  element.dataset.key = key;
  return element;
}

// Link to a batch, a job, or a response, whose id has the same digits as its job's.
export function link(id) {
  const [kind, digits] = id.split("_");
  const href = kind === "batch" ? addressOf("batches", id) : addressOf("jobs", `job_${digits}`);
  return node("a", { href, class: "id", title: id }, shortId(id));
}

// `columns` maps each heading to a function that returns a row's cell for that column.
export function table(rows, columns, ifEmpty, keyOf = (row) => row.id) {
  if (rows.length === 0) return hint(ifEmpty);
  const cells = (row) =>
    Object.entries(columns).map(([label, cell]) => node("td", { "data-label": label }, cell(row)));
  const headings = Object.keys(columns).map((label) => node("th", { "data-label": label }, label));
  return node("table", {},
    node("thead", {}, node("tr", {}, headings)),
    node("tbody", {}, rows.map((row) => node("tr", { "data-key": keyOf(row) }, cells(row)))));
}

export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return node("dl", {}, given.map(([name, value]) =>
    node("div", { "data-key": name }, node("dt", {}, name), node("dd", {}, value))));
}

export function pager(list, { page, id, filters }, [first, next] = ["Newest", "Older"]) {
  const pageAfter = (label, after) =>
    node("a", { href: addressOf(page, id, { ...filters, after }), "data-key": label }, label);
  return node("div", { class: "pager" },
    filters.after && pageAfter(first, null),
    list.has_more && pageAfter(next, list.last_id));
}
