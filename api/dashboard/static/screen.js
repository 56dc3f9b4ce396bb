// Draws a view without taking away what the user is about to press, with either the pointer or the keyboard.

import { node } from "./dom.js";
import { patchChildren } from "./patch.js";

export class Screen {
  // This is true while a table shows other rows than the latest view had, because the user is aiming at it.
  isHolding = false;
  #view;
  #pointer = null;
  #heldBody = null;
  // This is a button that a redraw put under the pointer in place of another one.
  #intruder = null;

  // `onRelease` is called when the pointer leaves a table whose rows were held.
  constructor(view, onRelease) {
    this.#view = view;
    const track = (event) => {
      const hasLeft = event.type === "pointerleave" || event.pointerType === "touch";
      this.#pointer = hasLeft ? null : [event.clientX, event.clientY];
      if (hasLeft || event.target !== this.#intruder) this.#intruder = null;
      if (this.#heldBody && (hasLeft || !this.#heldBody.contains(event.target))) {
        this.#heldBody = null;
        onRelease();
      }
    };
    addEventListener("pointermove", track);
    document.documentElement.addEventListener("pointerleave", track);
  }

  clear() {
    const hadFocus = this.#view.contains(document.activeElement);
    this.#view.replaceChildren();
    if (hadFocus) this.#view.focus({ preventScroll: true });
    this.#heldBody = this.#intruder = null;
    this.isHolding = false;
  }

  // `mayHold` is false when the user has asked for other rows. `pressed` is the control whose action has just ended.
  draw(nodes, { mayHold, pressed }) {
    const [pointedRow, pointedButton] = [this.#pointedAt("tbody tr"), this.#pointedAt("button")];
    const top = pointedRow?.getBoundingClientRect().top;
    const focusPath = ancestorsWithin(this.#view, document.activeElement);
    const focusedRow = this.#view.querySelector("tr:has(:focus-visible)");
    this.#heldBody = null;
    this.isHolding = false;

    patchChildren(this.#view, node("div", {}, nodes), (body, wanted) => {
      const leaves = (row) => row?.parentNode === body
        && ![...wanted.children].some((other) => other.dataset.key === row.dataset.key);
      if (!mayHold || leaves(pressed?.closest("tr")) || !body.querySelector("a, button")) return false;
      if (body.contains(pointedRow)) this.#heldBody = body;
      const holds = this.#heldBody === body || leaves(focusedRow);
      this.isHolding ||= holds;
      return holds;
    });

    if (mayHold && pointedRow?.isConnected) scrollBy(0, pointedRow.getBoundingClientRect().top - top);
    if (focusPath.length && !focusPath[0].isConnected) focusNear(focusPath);
    const buttonNow = this.#pointedAt("button");
    const isOwnResult = pressed && pointedButton === pressed && pointedRow === this.#pointedAt("tbody tr");
    if (pointedButton && buttonNow !== pointedButton && !isOwnResult) this.#intruder = buttonNow;
  }

  // Tell whether a click on this button was probably aimed at another one. A second click on it is taken as meant.
  isMisclick(button) {
    const isIntruder = button === this.#intruder;
    this.#intruder = null;
    return isIntruder;
  }

  #pointedAt(selector) {
    return (this.#pointer && document.elementFromPoint(...this.#pointer)?.closest(`#view ${selector}`)) ?? null;
  }
}

function ancestorsWithin(root, element) {
  return root.contains(element) ? [element, ...ancestorsWithin(root, element.parentElement)] : [];
}

// The focus goes to the nearest link, and never to another button, which a second press of Enter would set off.
function focusNear(path) {
  const target = path.filter((element) => element.isConnected).map((element) => element.querySelector("a"));
  (target.find(Boolean) ?? path.at(-1)).focus({ preventScroll: true });
}
