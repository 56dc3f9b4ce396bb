// The view of the webhook delivery log.

import { actions, button, card, link, pager, status, table, time } from "./dom.js";
import { get } from "./service.js";

export async function webhooks(_, after) {
  const page = await get("v1/webhook_deliveries", { after });
  const ifEmpty = "Nothing has been sent. Give a job or a batch a webhook_url, or register an endpoint.";
  return [card("Webhook deliveries", table(page.data, DELIVERIES, ifEmpty), pager(page, "webhooks", after))];
}

const DELIVERIES = {
  Event: (delivery) => delivery.event_type,
  Subject: (delivery) => link(delivery.subject_id),
  To: (delivery) => delivery.url,
  Status: (delivery) => status(delivery.status),
  "Last answer": ({ attempts }) => attempts.at(-1)?.status_code ?? attempts.at(-1)?.error,
  Created: (delivery) => time(delivery.created_at),
  "": (delivery) => actions(button("Replay", "post", `v1/webhook_deliveries/${delivery.id}/replay`)),
};
