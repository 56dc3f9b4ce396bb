// Asks for an API key if needed, shows the view that the URL hash names, and refreshes that view.

import { buttons, forms } from "./actions.js";
import { batches } from "./batches.js";
import { node, patch } from "./dom.js";
import { fleet } from "./fleet.js";
import { jobs } from "./jobs.js";
import { get, keys } from "./service.js";
import { webhooks } from "./webhooks.js";

const PAGES = { fleet, batches, jobs, webhooks };
const REFRESH_MS = 2000;

const query = (selector) => document.querySelector(selector);
const queryAll = (selector) => [...document.querySelectorAll(selector)];

let viewer = {}, latestRefresh = 0, timer, shownHash;

function showError(id, message) {
  query(id).textContent = message ?? "";
  query(id).hidden = !message;
}

function currentRoute() {
  const [, name, id, after] = location.hash.match(/^#(\w+)(?:\/(\w+))?(?:\?after=(\w+))?$/) ?? [];
  const isAllowed = Object.hasOwn(PAGES, name) && (name !== "fleet" || viewer.is_admin);
  return isAllowed ? { name, id, after } : { name: viewer.is_admin ? "fleet" : "batches" };
}

function showFrame({ name, id }) {
  query("nav").hidden = !viewer.tenant;
  query("#sign-in").hidden = !viewer.needs_key;
  query("#sign-out").hidden = !(viewer.tenant && keys.get());
  query("#tenant").textContent = (keys.get() && viewer.tenant) || "";
  query('nav a[href="#fleet"]').hidden = !viewer.is_admin;
  for (const tab of queryAll("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  for (const form of queryAll("[data-page]")) form.hidden = !viewer.tenant || form.dataset.page !== name || !!id;
}

async function fillModelMenus() {
  const { data } = await get("v1/models");
  for (const select of queryAll("select[name=model]")) {
    const listed = [...select.options].map((option) => option.value);
    select.append(...data.filter(({ id }) => !listed.includes(id)).map(({ id }) => new Option(id, id)));
  }
}

async function renderPage() {
  if (!viewer.tenant) viewer = await get("dashboard/viewer");
  const page = currentRoute();
  showFrame(page);
  if (viewer.refusal && (keys.get() || !viewer.needs_key)) throw new Error(viewer.refusal);
  if (!viewer.tenant) return [];
  if (query("[data-page]:not([hidden])")) await fillModelMenus();
  return PAGES[page.name](page.id, page.after);
}

async function refresh() {
  const thisRefresh = ++latestRefresh;
  clearTimeout(timer);
  const { nodes, error } = await renderPage().then((nodes) => ({ nodes }), (error) => ({ error }));
  // If a later refresh has started meanwhile, that refresh will update the view.
  if (thisRefresh !== latestRefresh) return;
  if (error?.status === 401) viewer = {};
  showError("#outage", error?.message);
  // After a failed refresh, the old data stays on screen unless the user signed out or navigated.
  if (nodes || !viewer.tenant || shownHash !== location.hash) {
    patch(query("#view"), node("div", { id: "view" }, nodes ?? []));
    shownHash = location.hash;
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

async function runAction(control, action) {
  control.disabled = true;
  showError("#refusal");
  try {
    location.hash = (await action()) ?? location.hash;
  } catch (error) {
    showError("#refusal", error.message);
    query("#refusal").scrollIntoView({ block: "nearest" });
  }
  control.disabled = false;
  refresh();
}

function useKey(key) {
  keys.set(key);
  viewer = {};
  query("#sign-in").reset();
}

addEventListener("submit", (event) => {
  event.preventDefault();
  const { id } = event.target, values = Object.fromEntries(new FormData(event.target));
  runAction(event.submitter, () => (id === "sign-in" ? useKey(values.key.trim()) : forms[id](values)));
});

addEventListener("click", ({ target }) => {
  if (target.id === "sign-out") runAction(target, () => useKey(null));
  if (!target.dataset?.action) return;
  const [name, ...args] = JSON.parse(target.dataset.action);
  runAction(target, () => buttons[name](...args));
});

addEventListener("hashchange", () => {
  showError("#refusal");
  refresh();
});
addEventListener("visibilitychange", refresh);
refresh();
