// The handlers of buttons and forms. Each takes the session, the form's values and an Idempotency-Key, and then its
// own arguments. It may return an address to go to, and a notice that says what it did.

import { addressOf } from "./address.js";
import { node } from "./dom.js";
import { shortId } from "./format.js";
import { saveRoute } from "./routes.js";
import { path } from "./session.js";
import { upload } from "./upload.js";

const DOWNLOAD_MS = 60_000;

export const ACTIONS = {
  upload,
  saveRoute,

  async submitPrompt({ session, values: { text, model, limit, priority }, key }) {
    const body = { model, messages: [{ role: "user", content: text }], max_tokens: Number(limit) || null };
    const job = await session.post("v1/jobs", { body, priority: priority || null }, key);
    return { goTo: addressOf("jobs", job.id) };
  },

  async cancelJob({ session }, id) {
    const job = await session.post(path`v1/jobs/${id}/cancel`);
    return { notice: job.status === "cancelled" ? `Stopped ${shortId(id)}.` : `${shortId(id)} had already ended.` };
  },

  async retryJob({ session, key }, id) {
    return { goTo: addressOf("jobs", (await session.post(path`v1/jobs/${id}/retry`, {}, key)).id) };
  },

  async cancelBatch({ session }, id) {
    await session.post(path`v1/batches/${id}/cancel`);
  },

  async changeBatch({ session }, id, changes) {
    await session.post(path`v1/batches/${id}`, changes);
  },

  async moveBatch({ session, values: { model, unpin } }, id) {
    await session.post(path`v1/batches/${id}`, { model, ...(unpin && { pin_weights: false }) });
    return { notice: `The waiting lines will run on ${model}.` };
  },

  // The key depends only on the batch, so a second tab or another user gets the same retry.
  async retryBatch({ session, values: { limit } }, id) {
    const changes = limit ? { max_tokens: Number(limit) } : {};
    const retry = await session.post(path`v1/batches/${id}/retry`, changes, `dashboard-retry-${id}`);
    return { goTo: addressOf("batches", retry.id) };
  },

  // The file is fetched by script, because a plain link could not send the API key.
  async download({ session }, fileId) {
    const { filename } = await session.get(path`v1/files/${fileId}`);
    const content = await session.download(path`v1/files/${fileId}/content`);
    const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
    node("a", { href, download: filename }).click();
    const release = () => URL.revokeObjectURL(href);
    session.ended.addEventListener("abort", release);
    setTimeout(release, DOWNLOAD_MS);
  },

  async replayDelivery({ session }, id) {
    const { attempts } = await session.get(path`v1/webhook_deliveries/${id}`);
    await session.post(path`v1/webhook_deliveries/${id}/replay`);
    session.replays.set(id, attempts.at(-1)?.at ?? 0);
  },

  async setQueuePaused({ session }, queue, paused) {
    await session.post(`v1/queues/${paused ? "pause" : "resume"}`, queue);
  },

  async removeRoute({ session }, name) {
    await session.delete(path`v1/routes/${name}`);
    return { goTo: addressOf("models"), notice: `Removed the route ${name}.` };
  },

  // `work` is the JSON text of the parameters that say what happens to the model's unfinished work.
  async retireModel({ session, values: { work } }, name) {
    const { pinned_batches: pinned } = await session.delete(path`v1/models/${name}`, JSON.parse(work ?? "{}"));
    const caveat = pinned ? ` Batches that will wait for its weights until their owners unpin them: ${pinned}.` : "";
    session.lastModels = null;
    return { goTo: addressOf("models"), notice: `Retired ${name}.${caveat}` };
  },
};
