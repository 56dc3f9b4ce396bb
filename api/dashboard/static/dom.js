// Helpers that build DOM nodes. A string always becomes a text node, and is never parsed as markup.

const SVG_TAGS = new Set(["svg", "path", "polyline"]);

export function node(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

// Make the DOM tree `shown` match `wanted`. Only the nodes that differ are replaced, so a refresh
// keeps the focus, the text selection and a click in progress.
export function patch(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  if (before.length !== after.length || !shown.cloneNode().isEqualNode(wanted.cloneNode())) {
    shown.replaceWith(wanted);
  } else {
    before.forEach((child, index) => patch(child, after[index]));
  }
}

export const card = (title, ...content) =>
  node("section", { class: "card" }, node("h2", {}, title), ...content);
export const hint = (...content) => node("p", { class: "hint" }, ...content);
export const actions = (...buttons) => node("div", { class: "actions" }, ...buttons);
export const status = (name) => node("span", { class: `status ${name}` }, name.replace("_", " "));
export const json = (value) => node("pre", {}, JSON.stringify(value, null, 2));

// A button stores its handler's name (see actions.js) and arguments in an attribute, not in a
// listener. `patch` keeps an old node if its markup equals the new node's, so the markup must say
// what a click does.
export const button = (label, action, ...args) =>
  node("button", { "data-action": JSON.stringify([action, ...args]) }, label);

export function link(id) {
  const [kind, digits] = id.split("_");
  const target = kind === "batch" ? `#batches/${id}` : `#jobs/job_${digits}`;
  return node("a", { href: target, class: "id", title: id }, `${kind}_…${digits.slice(-8)}`);
}

// `columns` maps each heading to a function that returns a row's cell for that column.
export function table(rows, columns, ifEmpty) {
  if (rows.length === 0) return hint(ifEmpty);
  const cells = (row) =>
    Object.entries(columns).map(([label, cell]) => node("td", { "data-label": label }, cell(row)));
  return node("table", {},
    node("thead", {}, node("tr", {}, Object.keys(columns).map((label) => node("th", {}, label)))),
    node("tbody", {}, rows.map((row) => node("tr", {}, cells(row)))));
}

export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return node("dl", {}, given.flatMap(([name, value]) => [node("dt", {}, name), node("dd", {}, value)]));
}

export function pager(page, path, after) {
  return actions(
    after && node("a", { href: `#${path}` }, "Newest"),
    page.has_more && node("a", { href: `#${path}?after=${page.last_id}` }, "Older"));
}

export const number = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 0 });
export const percent = (share) => `${Math.round(100 * share)}%`;
export const time = (seconds) =>
  seconds && new Date(1000 * seconds).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

export function duration(seconds) {
  if (seconds === null) return "";
  const [size, unit] = seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
  return `${number(Math.max(0, seconds) / size)} ${unit}`;
}
