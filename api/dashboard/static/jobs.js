// The views of the job list, of a batch's lines, and of a single job with its request and result.

import { addressOf } from "./address.js";
import {
  actions, anchor, button, card, digest, facts, hint, json, link, node, oneLine, pager, pair, status, table, waitReason,
} from "./dom.js";
import { duration, time } from "./format.js";
import { checkbox, choiceFilter, field, filterForm, form, input, searchFilter, select, statusFilter } from "./forms.js";
import { modelNames } from "./models.js";
import { path } from "./session.js";

const STATUSES = ["queued", "in_progress", "completed", "failed", "cancelled", "expired"];
const LINES_PER_PAGE = 50, GLIMPSE_LENGTH = 200;

export async function jobList(session, address) {
  const { filters } = address;
  const [jobs, models] = await Promise.all([fetchJobs(session, filters), modelNames(session)]);
  const ifEmpty = isFiltered(filters) ? "No job matches." : "No jobs yet. Submit a prompt above.";
  return [
    promptForm(models),
    card("Jobs",
      jobFilters(filters, "Part of an id", choiceFilter(filters, "Model", "model", models.all)),
      table(jobs.data, JOBS, ifEmpty),
      pager(jobs, address)),
  ];
}

export const fetchLines = (session, { id, filters }) =>
  fetchJobs(session, filters, { batch_id: id, order: "asc", limit: LINES_PER_PAGE });

export function linesCard(lines, address, errorCodes) {
  const { filters } = address;
  return card("Lines",
    jobFilters(filters, "Part of a custom_id or an id", choiceFilter(filters, "Cause", "error_code", errorCodes)),
    table(lines.data, LINES, isFiltered(filters) ? "No line matches." : "None yet, or they have been erased."),
    pager(lines, address, ["First", "Next"]));
}

function fetchJobs(session, { search, status, model, error_code, cut_off, after }, scope = {}) {
  // An id is shown with its middle left out, and a user may well paste it like that.
  const part = search?.trim().replace(/^job_…/, "");
  return session.get("v1/jobs", { search: part, status, model, error_code, cut_off, after, preview: true, ...scope });
}

const isFiltered = (filters) => Object.keys(filters).length > 0;

function jobFilters(filters, placeholder, extraFilter) {
  return filterForm(
    searchFilter(filters, placeholder),
    statusFilter(filters, STATUSES),
    extraFilter,
    checkbox("Cut off", "cut_off", !!filters.cut_off));
}

function promptForm(models) {
  return card("New job", form("Submit", ["submitPrompt"],
    field("Prompt", node("textarea", { name: "text", rows: 2, required: true }), "whole"),
    field("Run on", select("model", models.open, models.defaultForChat), "wide"),
    field("Max tokens", input("limit", { type: "number", min: 1, value: 256 })),
    field("Priority", select("priority", [["", "default"], "high", "normal", "low"]))));
}

// Each cell has a single line, so that a job that ends does not change the height of its row.
const OUTCOME = {
  Status: statusOf,
  Prompt: (job) => oneLine(job.preview),
  Answer: (job) => (job.wait_reason
    ? oneLine(job.wait_reason.message, "warn")
    : oneLine((job.error?.message ?? answerOf(job)).slice(0, GLIMPSE_LENGTH))),
};
const CANCEL = { "": (job) => !job.finished_at && actions(cancelButton(job)) };

const JOBS = {
  Job: (job) => link(job.id),
  ...OUTCOME,
  Priority: (job) => job.priority,
  Created: (job) => time(job.created_at),
  Took: took,
  ...CANCEL,
};

const LINES = {
  Line: (job) => node("a", { href: addressOf("jobs", job.id), title: job.id }, job.line),
  "Custom id": (job) => oneLine(String(job.custom_id ?? "")),
  ...OUTCOME,
  ...CANCEL,
};

export async function jobDetails(session, { id }) {
  const job = await session.get(path`v1/jobs/${id}`);
  // A job's request never changes and may be large, so it is not fetched again on each refresh.
  const request = session.lastRequest?.id === id
    ? session.lastRequest
    : { id, ...(await session.get(path`v1/jobs/${id}/request`)) };
  session.lastRequest = request;
  const answer = answerOf(job);
  return [
    card(job.id,
      facts({
        Status: statusOf(job),
        "Waits because": waitReason(job),
        "Queue position": job.queue_position,
        Model: anchor(job.model, addressOf("models", job.model)),
        Route: job.route,
        Weights: digest(job.fingerprint),
        Endpoint: job.endpoint,
        Priority: job.priority,
        Batch: job.batch_id && link(job.batch_id),
        Line: job.line,
        "Custom id": String(job.custom_id ?? ""),
        Created: time(job.created_at),
        Took: took(job),
        Attempts: job.attempts,
        Metadata: Object.keys(job.metadata).length && json(job.metadata),
      }),
      actions(job.finished_at ? button("Run again", "retryJob", job.id) : cancelButton(job))),
    job.error && node("p", { class: job.status === "failed" ? "error" : "warning" }, job.error.message),
    answer && card("Answer",
      node("pre", {}, answer),
      job.cut_off && node("p", { class: "warn" }, "The answer stops here because it reached its token limit.")),
    pair(
      card("Request", json(request.body)),
      card("Result", job.result ? json(job.result) : hint(job.finished_at ? "There is none." : "Not yet."))),
  ];
}

function statusOf(job) {
  return job.cut_off ? status("cut off", "warn") : status(job.status);
}

function cancelButton(job) {
  return button("Cancel", "cancelJob", job.id);
}

function took(job) {
  return job.finished_at && duration(job.finished_at - job.created_at);
}

// A result may hold no text at all: it may be an embedding, or only reasoning or a tool call.
function answerOf({ result }) {
  const choice = result?.choices?.[0];
  const message = result?.output?.find?.((item) => item?.type === "message");
  const text = choice?.message?.content ?? choice?.text ?? message?.content?.[0]?.text;
  return typeof text === "string" ? text : "";
}
