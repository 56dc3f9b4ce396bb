// The views of the job list and of a single job with its request and result.

import { actions, button, card, duration, facts, hint, json, link, node, pager, status, table, time } from "./dom.js";
import { get } from "./service.js";

// A job's request never changes and may be large, so it is not fetched again on each refresh.
let lastRequest = {};

export async function jobs(id, after) {
  if (id) return jobDetails(await get(`v1/jobs/${id}`));
  const page = await get("v1/jobs", { after });
  return [card("Jobs", table(page.data, JOBS, "No jobs yet. Submit a prompt above."), pager(page, "jobs", after))];
}

export const JOBS = {
  Job: (job) => link(job.id),
  Status: (job) => status(job.status),
  Priority: (job) => job.priority,
  Created: (job) => time(job.created_at),
  Took: took,
  Answer: (job) => shortened(job.error?.message ?? answerOf(job)),
  "": (job) => !job.finished_at && actions(cancel(job)),
};

async function jobDetails(job) {
  if (lastRequest.id !== job.id) lastRequest = { id: job.id, ...(await get(`v1/jobs/${job.id}/request`)) };
  const answer = answerOf(job);
  return [
    card(job.id,
      facts({
        Status: status(job.status),
        "Queue position": job.queue_position,
        Model: job.model,
        Endpoint: job.endpoint,
        Priority: job.priority,
        Batch: job.batch_id && link(job.batch_id),
        Created: time(job.created_at),
        Took: took(job),
        Attempts: job.attempts,
        Metadata: Object.keys(job.metadata).length && json(job.metadata),
      }),
      actions(job.finished_at ? button("Run again", "retryJob", job.id, job.priority) : cancel(job))),
    job.error && node("p", { class: "error" }, job.error.message),
    answer && card("Answer", node("pre", {}, answer)),
    node("div", { class: "pair" },
      card("Request", json(lastRequest.body)),
      card("Result", job.result ? json(job.result) : hint(job.finished_at ? "There is none." : "Not yet."))),
  ];
}

function cancel(job) {
  return button("Cancel", "post", `v1/jobs/${job.id}/cancel`);
}

function took(job) {
  return job.finished_at && duration(job.finished_at - job.created_at);
}

function answerOf({ result }) {
  const choice = result?.choices?.[0];
  return choice?.message?.content ?? choice?.text ?? result?.output?.[0].content[0].text ?? "";
}

function shortened(text) {
  return text.length > 70 ? `${text.slice(0, 70)}…` : text;
}
