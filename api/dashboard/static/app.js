// Asks for a key if one is needed, shows the page that the address names, and keeps it current.

import { buttons, forms } from "./actions.js";
import { batches } from "./batches.js";
import { node, patch } from "./dom.js";
import { fleet } from "./fleet.js";
import { jobs } from "./jobs.js";
import { get, keys } from "./service.js";
import { webhooks } from "./webhooks.js";

const PAGES = { fleet, batches, jobs, webhooks };
const REFRESH_MS = 2000;

const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

let viewer = {}, latest = 0, timer, shownAddress;

function say(id, message) {
  one(id).textContent = message ?? "";
  one(id).hidden = !message;
}

function address() {
  const [, name, id, after] = location.hash.match(/^#(\w+)(?:\/(\w+))?(?:\?after=(\w+))?$/) ?? [];
  const isAllowed = Object.hasOwn(PAGES, name) && (name !== "fleet" || viewer.is_admin);
  return isAllowed ? { name, id, after } : { name: viewer.is_admin ? "fleet" : "batches" };
}

function showFrame({ name, id }) {
  one("nav").hidden = !viewer.tenant;
  one("#sign-in").hidden = !viewer.needs_key;
  one("#sign-out").hidden = !(viewer.tenant && keys.get());
  one("#tenant").textContent = (keys.get() && viewer.tenant) || "";
  one('nav a[href="#fleet"]').hidden = !viewer.is_admin;
  for (const tab of all("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  for (const form of all("[data-page]")) form.hidden = !viewer.tenant || form.dataset.page !== name || !!id;
}

async function offerModels() {
  const { data } = await get("v1/models");
  for (const select of all("select[name=model]")) {
    const offered = [...select.options].map((option) => option.value);
    select.append(...data.filter(({ id }) => !offered.includes(id)).map(({ id }) => new Option(id, id)));
  }
}

async function content() {
  if (!viewer.tenant) viewer = await get("dashboard/viewer");
  const page = address();
  showFrame(page);
  if (viewer.refusal && (keys.get() || !viewer.needs_key)) throw new Error(viewer.refusal);
  if (!viewer.tenant) return [];
  if (one("[data-page]:not([hidden])")) await offerModels();
  return PAGES[page.name](page.id, page.after);
}

async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  const { nodes, error } = await content().then((nodes) => ({ nodes }), (error) => ({ error }));
  if (turn !== latest) return; // a later one has begun
  if (error?.status === 401) viewer = {};
  say("#outage", error?.message);
  // Through an outage, the last that was known stays in view.
  if (nodes || !viewer.tenant || shownAddress !== location.hash) {
    patch(one("#view"), node("div", { id: "view" }, nodes ?? []));
    shownAddress = location.hash;
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

async function act(control, action) {
  control.disabled = true;
  say("#refusal");
  try {
    location.hash = (await action()) ?? location.hash;
  } catch (error) {
    say("#refusal", error.message);
    one("#refusal").scrollIntoView({ block: "nearest" });
  }
  control.disabled = false;
  refresh();
}

function useKey(key) {
  keys.set(key);
  viewer = {};
  one("#sign-in").reset();
}

addEventListener("submit", (event) => {
  event.preventDefault();
  const { id } = event.target, values = Object.fromEntries(new FormData(event.target));
  act(event.submitter, () => (id === "sign-in" ? useKey(values.key.trim()) : forms[id](values)));
});

addEventListener("click", ({ target }) => {
  if (target.id === "sign-out") act(target, () => useKey(null));
  if (!target.dataset?.action) return;
  const [name, ...given] = JSON.parse(target.dataset.action);
  act(target, () => buttons[name](...given));
});

addEventListener("hashchange", () => {
  say("#refusal");
  refresh();
});
addEventListener("visibilitychange", refresh);
refresh();
