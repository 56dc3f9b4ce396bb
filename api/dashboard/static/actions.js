// The handlers of buttons and forms. The dashboard navigates to any URL hash that they return.

import { node } from "./dom.js";
import { call, get, post } from "./service.js";

export const buttons = {
  async post(path, body) {
    await post(path, body);
  },

  async retryBatch(id) {
    return `#batches/${(await post(`v1/batches/${id}/retry`)).id}`;
  },

  async retryJob(id, priority) {
    const request = await get(`v1/jobs/${id}/request`);
    return `#jobs/${(await post("v1/jobs", { ...request, priority })).id}`;
  },

  // The file is fetched by script, because a plain link could not send the API key.
  async download(fileId) {
    const { filename } = await get(`v1/files/${fileId}`);
    const content = await (await call(`v1/files/${fileId}/content`)).blob();
    const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
    node("a", { href, download: filename }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  },
};

export const forms = {
  async upload({ file, endpoint, model }) {
    const form = new FormData();
    form.set("purpose", "batch");
    form.set("file", file);
    const { id } = await post("v1/files", form);
    const batch = await post("v1/batches", { input_file_id: id, endpoint, model: model || null });
    return `#batches/${batch.id}`;
  },

  async prompt({ text, model, limit, priority }) {
    const body = { model, messages: [{ role: "user", content: text }], max_tokens: Number(limit) || null };
    return `#jobs/${(await post("v1/jobs", { body, priority: priority || null })).id}`;
  },
};
