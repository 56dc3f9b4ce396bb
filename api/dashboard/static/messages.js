// The messages at the foot of the window: what the last action did, and whether the view is still current.

import { node } from "./dom.js";
import { time } from "./format.js";

const NOTICE_MS = 15_000;

export class Messages {
  #view;
  #noticeTimer;
  #refusalWasOutage = false;
  #isInOutage = false;

  constructor(view) {
    this.#view = view;
  }

  showNotice(text) {
    show("notice", text);
    clearTimeout(this.#noticeTimer);
    this.#noticeTimer = setTimeout(() => show("notice"), NOTICE_MS);
  }

  showRefusal(error) {
    this.#refusalWasOutage = error.isOutage;
    // A request that got no answer may still have arrived.
    const text = error.isOutage && !error.status
      ? "Your request got no answer, so it may not have been done. It is safe to try again."
      : error.message;
    const dismiss = node("button", {}, "Dismiss");
    dismiss.addEventListener("click", () => show("refusal"));
    show("refusal", text, dismiss);
  }

  clearActionMessages() {
    show("notice");
    show("refusal");
  }

  // `shownAt` is the time of the data that stays on screen, if any does.
  showOutage(text, shownAt) {
    this.#isInOutage = true;
    show("outage", shownAt ? `${text} This page shows how things stood at ${time(shownAt)}.` : text);
    this.#view.classList.add("stale");
  }

  endOutage() {
    if (this.#isInOutage && this.#refusalWasOutage) show("refusal");
    this.#isInOutage = false;
    show("outage");
    this.#view.classList.remove("stale");
  }
}

function show(id, text = "", ...controls) {
  const element = document.getElementById(id);
  // A screen reader announces each change, so a message that is the same is left as it is.
  if (element.textContent !== text) element.replaceChildren(text, ...controls);
  element.hidden = !text;
}
