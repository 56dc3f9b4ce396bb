// The views of the webhook delivery log, and of a single delivery with its tries.

import { addressOf } from "./address.js";
import { actions, anchor, button, card, facts, link, node, oneLine, pager, status, table } from "./dom.js";
import { duration, time } from "./format.js";
import { filterForm, statusFilter } from "./forms.js";
import { path } from "./session.js";

// The service keeps only this many of a delivery's latest tries.
const LOGGED_TRIES = 20;

export async function deliveryList(session, address) {
  const { filters } = address;
  const list = await session.get("v1/webhook_deliveries", { status: filters.status, after: filters.after });
  const columns = {
    Event: (delivery) => anchor(delivery.event_type, addressOf("webhooks", delivery.id)),
    Subject: subjectOf,
    To: (delivery) => oneLine(delivery.url),
    Status: (delivery) => status(delivery.status),
    Tries: triesOf,
    "Last answer": (delivery) => [oneLine(answerTo(delivery.attempts.at(-1))), replayOutcome(session, delivery)],
    "Next try": (delivery) => nextTry(delivery, session.now),
    Created: (delivery) => time(delivery.created_at),
    "": replayButton,
  };
  const ifEmpty = filters.status
    ? "No delivery matches."
    : "Nothing has been sent. Give a job or a batch a webhook_url, or register an endpoint.";
  return card("Webhook deliveries",
    filterForm(statusFilter(filters, ["pending", "delivered", "failed"])),
    table(list.data, columns, ifEmpty),
    pager(list, address));
}

export async function deliveryDetails(session, { id }) {
  const delivery = await session.get(path`v1/webhook_deliveries/${id}`);
  const columns = { Time: (attempt) => time(attempt.at), Answer: answerTo };
  return [
    card(delivery.id,
      facts({
        Event: delivery.event_type,
        Subject: subjectOf(delivery),
        To: delivery.url,
        Status: status(delivery.status),
        Tries: triesOf(delivery),
        "Next try": nextTry(delivery, session.now),
        Replay: replayOutcome(session, delivery),
        Created: time(delivery.created_at),
      }),
      replayButton(delivery)),
    card("Tries", table(delivery.attempts, columns, "None yet.", (attempt) => attempt.at)),
  ];
}

// The subject of a route's event is the route's name, which may look like anything.
function subjectOf({ event_type: type, subject_id: id }) {
  return type.startsWith("route.") ? anchor(id, addressOf("routes", id)) : link(id);
}

function triesOf({ attempts, attempts_left: left, status: name }) {
  const made = `${attempts.length}${attempts.length === LOGGED_TRIES ? "+" : ""} made`;
  return name === "delivered" ? made : `${made}, ${left || "none"} left`;
}

function answerTo(attempt) {
  return attempt && (attempt.status_code ? `HTTP ${attempt.status_code}` : attempt.error);
}

function nextTry({ status: name, next_attempt_at: at }, now) {
  // The service's time is known only to about two seconds.
  const wait = at - now > 2 ? `in ${duration(Math.round(at - now))}` : "now";
  return name === "pending" && node("span", { title: time(at) }, wait);
}

function replayOutcome(session, { id, attempts }) {
  if (!session.replays.has(id)) return null;
  const attempt = attempts.find(({ at }) => at > session.replays.get(id));
  return oneLine(attempt ? `Replayed: ${answerTo(attempt)}` : "Replay queued", "active");
}

function replayButton({ id }) {
  return actions(button("Replay", "replayDelivery", id));
}
