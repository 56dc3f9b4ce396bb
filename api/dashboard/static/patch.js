// Updates the DOM in place, so that a refresh keeps the focus, the text selection and what the user has typed.

// This attribute marks a control whose action is running. No view sets it, so `patch` leaves it alone.
export const BUSY = "aria-disabled";

// Make `shown` match `wanted`. `holds(body, wantedBody)` says whether a table's rows must keep their places. Such
// rows are still updated, but none is added, removed or moved.
export function patch(shown, wanted, holds) {
  if (shown.isEqualNode(wanted)) return;
  if (shown.nodeType === Node.TEXT_NODE) {
    shown.data = wanted.data;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (name !== BUSY && !wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patchChildren(shown, wanted, holds);
}

export function patchChildren(shown, wanted, holds) {
  const [before, after] = [childrenByKey(shown), childrenByKey(wanted)];
  const isHeld = shown.tagName === "TBODY" && String([...before.keys()]) !== String([...after.keys()])
    && holds(shown, wanted);
  for (const [key, child] of before) {
    if (after.has(key)) patch(child, after.get(key), holds);
    else if (isHeld) child.classList.add("stale");
    else child.remove();
  }
  if (!isHeld) arrange(shown, [...after].map(([key, child]) => before.get(key) ?? child));
}

// Children are matched by their key or action. Those that have neither are matched by their kind and order.
function childrenByKey(parent) {
  const children = new Map(), counts = new Map();
  for (const child of parent.childNodes) {
    const kind = `${child.nodeName} ${child.dataset?.key ?? child.dataset?.action ?? child.classList?.[0]}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    children.set(`${kind} ${counts.get(kind)}`, child);
  }
  return children;
}

// Moving a node takes the focus from it, so the other children are arranged around the one that has the focus.
function arrange(parent, children) {
  let next = null;
  for (const child of children.toReversed()) {
    const isInPlace = child.parentNode === parent && child.nextSibling === next;
    if (!isInPlace && !child.contains(document.activeElement)) parent.insertBefore(child, next);
    next = child;
  }
}
