// The views of the batch list and of a single batch with its lines.

import { actions, button, card, duration, facts, hint, json, link, node, number, pager, status, table, time } from "./dom.js";
import { JOBS } from "./jobs.js";
import { get } from "./service.js";

const CAN_BE_CANCELLED = ["validating", "in_progress"];
const CAN_BE_RETRIED = ["completed", "cancelled", "expired"];

const fileNames = new Map();

export async function batches(id, after) {
  if (id) return batchDetails(await get(`v1/batches/${id}`), after);
  const page = await get("v1/batches", { after });
  // The list route omits the estimated finish time, so each running batch is fetched separately.
  const rows = await Promise.all(page.data.map((batch) =>
    (batch.status === "in_progress" ? get(`v1/batches/${batch.id}`) : batch)));
  await loadFileNames(rows);
  const ifEmpty = "No batches yet. Upload a file with one request a line, in OpenAI's batch format.";
  return [card("Batches", table(rows, BATCHES, ifEmpty), pager(page, "batches", after))];
}

const BATCHES = {
  Batch: (batch) => link(batch.id),
  File: (batch) => fileNames.get(batch.input_file_id),
  Status: statusOf,
  Progress: progress,
  "Time left": timeLeft,
  Created: (batch) => time(batch.created_at),
  "": actionsOf,
};

const ERRORS = { Line: (error) => error.line, Error: (error) => error.message };

const PROBLEMS = {
  Cause: (row) => row.code ?? "cut off by a token limit",
  Lines: (row) => number(row.count),
  Example: (row) => row.example && link(row.example.job_id),
  "Custom id": (row) => row.example?.custom_id,
  Message: (row) => row.example?.message,
};

async function batchDetails(batch, after) {
  const [lines] = await Promise.all([get("v1/jobs", { batch_id: batch.id, after }), loadFileNames([batch])]);
  return [
    card(batch.id,
      facts({
        Status: statusOf(batch),
        File: fileNames.get(batch.input_file_id),
        Progress: progress(batch),
        "Time left": timeLeft(batch),
        Model: batch.model,
        Priority: batch.priority,
        "Retry of": batch.retry_of && link(batch.retry_of),
        Created: time(batch.created_at),
        Tokens: `${number(batch.usage.input_tokens)} in, ${number(batch.usage.output_tokens)} out`,
        Metadata: batch.metadata && json(batch.metadata),
      }),
      actionsOf(batch)),
    ...problems(batch),
    batch.errors
      ? card("Why the file was refused", table(batch.errors.data, ERRORS, ""))
      : card("Lines", table(lines.data, JOBS, "None yet, or they have been erased."), pager(lines, `batches/${batch.id}`, after)),
  ];
}

function problems({ id, cut_off: cutOff, failures }) {
  const title = "Cut-off answers and failures";
  if (!cutOff) return [card(title, hint("They were not counted, because an earlier release ran this batch."))];
  const rows = cutOff.count ? [cutOff, ...failures] : failures;
  const howToRetry = cutOff.count > 0 && hint("To run the cut-off lines again with a larger limit, POST ",
    node("code", {}, '{"max_tokens": N}'), " to ", node("code", {}, `/v1/batches/${id}/retry`), " once the batch has ended.");
  return rows.length ? [card(title, table(rows, PROBLEMS, ""), howToRetry)] : [];
}

// Cache the names of the batches' input files. The names come from the file list, because a file
// may have been deleted, and fetching it by id would then fail.
async function loadFileNames(rows) {
  const unknown = rows.map((batch) => batch.input_file_id).filter((id) => !fileNames.has(id));
  if (unknown.length === 0) return;
  const files = await get("v1/files", { purpose: "batch", limit: 1000 });
  for (const id of unknown) fileNames.set(id, files.data.find((file) => file.id === id)?.filename);
}

function statusOf(batch) {
  return status(batch.paused && batch.status === "in_progress" ? "paused" : batch.status);
}

function progress({ request_counts: { total, completed, failed }, cut_off: cutOff }) {
  const caveat = cutOff?.count ? ` (${number(cutOff.count)} cut off)` : "";
  return total > 0 && node("div", {},
    `${number(completed)} of ${number(total)}${caveat}${failed ? `, ${number(failed)} failed` : ""}`,
    node("progress", { max: total, value: completed + failed }));
}

function timeLeft(batch) {
  return batch.estimated_finish_at && duration(Math.round(batch.estimated_finish_at - Date.now() / 1000));
}

function actionsOf(batch) {
  const canRetry = CAN_BE_RETRIED.includes(batch.status) && batch.request_counts.failed > 0;
  return actions(
    batch.output_file_id && button("Results", "download", batch.output_file_id),
    batch.error_file_id && button("Errors", "download", batch.error_file_id),
    canRetry && button("Retry", "retryBatch", batch.id),
    CAN_BE_CANCELLED.includes(batch.status) && button("Cancel", "post", `v1/batches/${batch.id}/cancel`));
}
