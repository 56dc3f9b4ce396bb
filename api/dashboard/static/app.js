// Signs the user in and out, keeps the view that the address names up to date, and runs the user's actions.

import { ACTIONS } from "./actions.js";
import { addressOf, claimAddress, clearAddress, currentAddress } from "./address.js";
import { batchDetails, batchList } from "./batches.js";
import { fleet } from "./fleet.js";
import { showFilters } from "./forms.js";
import { jobDetails, jobList } from "./jobs.js";
import { Messages } from "./messages.js";
import { modelDetails, modelList } from "./models.js";
import { BUSY } from "./patch.js";
import { routeDetails } from "./routes.js";
import { Screen } from "./screen.js";
import { randomId, ServiceError, Session } from "./session.js";
import { usage } from "./usage.js";
import { deliveryDetails, deliveryList } from "./webhooks.js";

// A view takes the session and the address, and returns nodes. `details` is the view for an address with an id.
const PAGES = {
  fleet: { list: fleet, needsAdmin: true },
  models: { list: modelList, details: modelDetails },
  routes: { list: modelList, details: routeDetails, needsAdmin: true, tab: "models" },
  batches: { list: batchList, details: batchDetails },
  jobs: { list: jobList, details: jobDetails },
  webhooks: { list: deliveryList, details: deliveryDetails },
  usage: { list: usage },
};
const REFRESH_MS = 2000, FROZEN_MS = 5000;

const element = (id) => document.getElementById(id);
const view = element("view");
const messages = new Messages(view), screen = new Screen(view, () => refresh());

let session = Session.resume(), latestRefresh = 0, timer;
// This describes what is on screen: its page and id, its whole address, and the time of its data.
let shown = {};

function allowedAddress() {
  const address = currentAddress(), isAdmin = session.viewer.is_admin;
  const isAllowed = Object.hasOwn(PAGES, address.page) && (isAdmin || !PAGES[address.page].needsAdmin);
  return isAllowed ? address : { page: isAdmin ? "fleet" : "batches", filters: {} };
}

function showFrame() {
  const { viewer, key } = session, { page, id } = allowedAddress();
  document.querySelector("nav").hidden = !viewer.tenant;
  for (const tab of document.querySelectorAll("nav a")) {
    const name = tab.hash.slice(1);
    tab.hidden = !!PAGES[name].needsAdmin && !viewer.is_admin;
    tab.ariaCurrent = name === (PAGES[page].tab ?? page) ? "page" : null;
  }
  element("sign-in").hidden = !viewer.needs_key;
  element("sign-out").hidden = !key;
  element("tenant").textContent = (key && viewer.tenant) || "";
  if (shown.place !== addressOf(page, id)) {
    shown = { place: addressOf(page, id) };
    screen.clear();
  }
  element("held").hidden = !screen.isHolding;
}

// `asking` stays the same session throughout, even if the user signs out while a request is in flight.
async function render(asking) {
  if (!asking.viewer.tenant) {
    const viewer = await asking.get("dashboard/viewer");
    if (viewer.needs_key && asking.key) throw new ServiceError(viewer.refusal, 401);
    if (viewer.refusal && !viewer.needs_key) throw new ServiceError(viewer.refusal, 403);
    asking.viewer = viewer;
  }
  claimAddress(session);
  showFrame();
  if (!asking.viewer.tenant) return [];
  const address = allowedAddress(), { list, details } = PAGES[address.page];
  return ((address.id && details) || list)(asking, address);
}

async function refresh(pressed = null) {
  const thisRefresh = ++latestRefresh;
  clearTimeout(timer);
  timer = setTimeout(() => messages.showOutage("The service is not answering.", shown.at), FROZEN_MS);
  view.toggleAttribute("data-loading", true);
  const { nodes, error } = await render(session).then((nodes) => ({ nodes }), (error) => ({ error }));
  // If a later refresh has started meanwhile, that refresh will update the view.
  if (thisRefresh !== latestRefresh) return;
  if (error?.status === 401 && (session.key || session.viewer.tenant)) return signOut(error);
  if (error) {
    messages.showOutage(error.message, shown.at);
  } else {
    messages.endOutage();
    screen.draw(nodes, { mayHold: shown.hash === location.hash, pressed });
    Object.assign(shown, { hash: location.hash, at: session.viewer.tenant && session.now });
  }
  showFrame();
  view.toggleAttribute("data-loading", false);
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function switchTo(next) {
  session.end();
  session = next;
  shown = {};
  messages.clearActionMessages();
  messages.endOutage();
  element("sign-in").reset();
  showFrame();
  refresh();
}

async function signIn(key) {
  const next = new Session(key, randomId()), viewer = await next.get("dashboard/viewer");
  if (viewer.refusal) throw new Error(viewer.refusal);
  next.viewer = viewer;
  next.save();
  switchTo(next);
}

function signOut(error = null) {
  Session.forgetSaved();
  clearAddress();
  switchTo(new Session());
  if (error) messages.showRefusal(error);
}

// Run `task` unless the control's earlier task is still running. The control stays busy until the view shows the
// result. It is not `disabled`, because that would take the focus from it.
async function press(control, task) {
  if (control.hasAttribute(BUSY)) return;
  const { ended } = session;
  control.setAttribute(BUSY, "true");
  messages.clearActionMessages();
  try {
    await task();
  } catch (error) {
    if (!ended.aborted) messages.showRefusal(error);
  }
  if (!ended.aborted) await refresh(control);
  control.removeAttribute(BUSY);
}

// An action keeps its Idempotency-Key until it succeeds, so trying again after a lost answer creates nothing twice.
async function act(action, values = {}) {
  const [name, ...args] = JSON.parse(action), { idempotencyKeys, ended } = session, startedAt = location.hash;
  const intent = action + JSON.stringify(values, (_, value) =>
    (value instanceof File ? [value.name, value.size, value.lastModified] : value));
  if (!idempotencyKeys.has(intent)) idempotencyKeys.set(intent, randomId());
  const { goTo, notice } = await ACTIONS[name]({ session, values, key: idempotencyKeys.get(intent) }, ...args) ?? {};
  idempotencyKeys.delete(intent);
  if (ended.aborted) return;
  if (goTo && location.hash === startedAt) history.pushState(null, "", goTo);
  if (notice) messages.showNotice(notice);
}

const valuesOf = (form) => Object.fromEntries(new FormData(form));

function applyFilters(form) {
  // A half-typed field reports a change when its view is cleared. Its text must not reach the next view's address.
  if (shown.hash === undefined) return;
  const { page, id } = allowedAddress();
  location.hash = addressOf(page, id, valuesOf(form));
}

addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target, values = valuesOf(form);
  if (form.role === "search") applyFilters(form);
  else if (form === element("sign-in")) press(event.submitter, () => signIn(values.key.trim()));
  else press(event.submitter, () => act(form.dataset.submit, values).then(() => form.reset()));
});

addEventListener("change", ({ target }) => {
  if (target.form?.role === "search") applyFilters(target.form);
});

addEventListener("click", (event) => {
  const button = event.target.closest("button"), isPointer = event.detail > 0;
  if (!button) return;
  if (event.detail > 1) {
    // By the second click of a double click, Pause may have become Resume, or another page may be open.
    event.preventDefault();
  } else if (isPointer && screen.isMisclick(button)) {
    event.preventDefault();
    messages.showNotice("The page changed under the pointer, so nothing was done. Look again before you click.");
  } else if (button === element("sign-out")) {
    signOut();
  } else if (button.dataset.action) {
    press(button, () => act(button.dataset.action));
  }
});

addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) event.preventDefault();
});

addEventListener("hashchange", () => {
  claimAddress(session);
  messages.clearActionMessages();
  showFilters(view, currentAddress().filters);
  refresh();
});

// Back can restore this page from the browser's memory after its user has signed out in a later copy of it.
addEventListener("pageshow", () => {
  if (Session.resume().id !== session.id) switchTo(Session.resume());
});

addEventListener("visibilitychange", () => refresh());
refresh();
