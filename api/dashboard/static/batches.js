// The views of the batch list and of a single batch with its lines.

import { addressOf } from "./address.js";
import {
  actions, anchor, button, card, digest, facts, hint, json, link, node, oneLine, pager, status, table, toggle,
  waitReason, warning,
} from "./dom.js";
import { duration, number, time } from "./format.js";
import { checkbox, choiceFilter, field, filterForm, form, input, searchFilter, select, statusFilter } from "./forms.js";
import { fetchLines, linesCard } from "./jobs.js";
import { modelNames } from "./models.js";
import { path } from "./session.js";
import { uploadForm } from "./upload.js";

const OPEN = ["validating", "in_progress"];
const RETRYABLE = ["completed", "cancelled", "expired"];
const STATUSES = [...OPEN, "cancelling", "finalizing", ...RETRYABLE, "failed"];
// The API counts the lines with these codes as failed, although nothing went wrong with them.
const NOT_RUN = new Map([["batch_cancelled", "cancelled"], ["batch_expired", "expired"]]);

const isOpen = (batch) => OPEN.includes(batch.status);
const canRetry = (batch) => RETRYABLE.includes(batch.status) && !batch.retried_by;

export async function batchList(session, address) {
  const { filters } = address, { status, model, after } = filters;
  const search = filters.search?.trim().replace(/^batch_…/, "");
  const [list, models] = await Promise.all([
    session.get("v1/batches", { search, status, model, after }),
    modelNames(session),
  ]);
  // The list route omits the estimated finish time, so each running batch is fetched separately.
  const batches = await Promise.all(list.data.map((batch) =>
    (batch.status === "in_progress" ? session.get(path`v1/batches/${batch.id}`) : batch)));
  await loadFileNames(session, batches);
  const columns = {
    Batch: (batch) => link(batch.id),
    File: (batch) => oneLine(session.fileNames.get(batch.input_file_id)),
    Status: (batch) => [statusOf(batch), !batch.paused && waitReason(batch)],
    Progress: progress,
    "Time left": (batch) => timeLeft(batch, session.now),
    Created: (batch) => time(batch.created_at),
    "": (batch) => actions(batch.retried_by && anchor("Its retry", addressOf("batches", batch.retried_by)),
      buttonsOf(batch)),
  };
  const ifEmpty = Object.keys(filters).length
    ? "No batch matches."
    : "No batches yet. Upload a file with one request a line, in OpenAI's batch format.";
  return [
    uploadForm(models.open),
    card("Batches",
      filterForm(
        searchFilter(filters, "Part of an id"),
        statusFilter(filters, STATUSES),
        choiceFilter(filters, "Model", "model", models.all)),
      table(batches, columns, ifEmpty),
      pager(list, address)),
  ];
}

export async function batchDetails(session, address) {
  const [batch, lines, models] = await Promise.all([
    session.get(path`v1/batches/${address.id}`),
    fetchLines(session, address),
    modelNames(session),
  ]);
  await loadFileNames(session, [batch]);
  const pinButton = toggle("pin", batch.pin_weights ? "Unpin weights" : "Pin weights",
    "changeBatch", batch.id, { pin_weights: !batch.pin_weights });
  return [
    card(batch.id,
      facts({
        Status: statusOf(batch),
        "Waits because": waitReason(batch),
        File: session.fileNames.get(batch.input_file_id),
        Progress: progress(batch),
        "Time left": timeLeft(batch, session.now),
        Model: batch.model && anchor(batch.model, addressOf("models", batch.model)),
        Weights: weightsOf(batch),
        Priority: batch.priority,
        "Retry of": batch.retry_of && link(batch.retry_of),
        "Retried by": batch.retried_by && link(batch.retried_by),
        Created: time(batch.created_at),
        Tokens: `${number(batch.usage.input_tokens)} in, ${number(batch.usage.output_tokens)} out`,
        Metadata: batch.metadata && json(batch.metadata),
      }),
      actions(buttonsOf(batch), isOpen(batch) && pinButton),
      batch.status === "in_progress" && moveForm(batch, models.open)),
    mixedWeightsWarning(batch),
    causesCard(batch),
    batch.errors
      ? card("Why the file was refused", table(batch.errors.data, FILE_ERRORS, ""))
      : linesCard(lines, address, (batch.failures ?? []).map(({ code }) => [code, NOT_RUN.get(code) ?? code])),
  ];
}

const FILE_ERRORS = { Line: (error) => error.line, Error: (error) => error.message };

// The names come from the file list, because a file may have been deleted, and fetching it by id would then fail.
async function loadFileNames(session, batches) {
  const unknown = batches.map((batch) => batch.input_file_id).filter((id) => !session.fileNames.has(id));
  if (unknown.length === 0) return;
  const files = await session.get("v1/files", { purpose: "batch", limit: 1000 });
  for (const id of unknown) session.fileNames.set(id, files.data.find((file) => file.id === id)?.filename);
}

// Split the API's count of failed lines into pairs of a label and a count. A batch that an earlier release ran has no
// counts by cause.
function unsuccessfulCounts({ request_counts: { failed }, failures }) {
  if (!failures) return failed ? [["without an answer", failed]] : [];
  const notRun = failures.filter(({ code }) => NOT_RUN.has(code)).map(({ code, count }) => [NOT_RUN.get(code), count]);
  const trulyFailed = notRun.reduce((rest, [, count]) => rest - count, failed);
  return trulyFailed ? [["failed", trulyFailed], ...notRun] : notRun;
}

function statusOf(batch) {
  if (batch.paused && isOpen(batch)) return status("paused");
  if (batch.status !== "completed" || batch.request_counts.failed === 0) return status(batch.status);
  const { failed } = Object.fromEntries(unsuccessfulCounts(batch));
  if (failed === batch.request_counts.total) return status("every line failed", "bad");
  return status(failed ? "completed with failures" : "completed in part", "warn");
}

function progress(batch) {
  const { total, completed, failed } = batch.request_counts;
  const cutOff = batch.cut_off?.count ? ` (${number(batch.cut_off.count)} cut off)` : "";
  const others = unsuccessfulCounts(batch).map(([label, count]) => `, ${number(count)} ${label}`).join("");
  return total > 0 && node("div", {},
    `${number(completed)} of ${number(total)}${cutOff}${others}`,
    node("progress", { max: total, value: isOpen(batch) ? completed + failed : completed }));
}

function timeLeft(batch, now) {
  return batch.estimated_finish_at && duration(Math.round(batch.estimated_finish_at - now));
}

// Several models answer a batch only if someone asked for that, so only other weights under one name get a warning.
function mixedWeightsWarning({ fingerprints }) {
  const count = (key) => new Set(fingerprints.map((each) => each[key])).size;
  return count("model") < fingerprints.length
    && warning(`${count("fingerprint")} different sets of weights answered this batch's lines.`);
}

function weightsOf({ fingerprints, pin_weights: isPinned }) {
  const rows = fingerprints.map(({ model, fingerprint }) => node("div", {}, digest(fingerprint), ` of ${model}`));
  return (rows.length > 0 || isPinned) && [rows, isPinned && hint("Pinned: only the weights that began it answer.")];
}

function buttonsOf(batch) {
  const { id, paused } = batch;
  return [
    batch.output_file_id && button("Results", "download", batch.output_file_id),
    batch.error_file_id && button("Errors", "download", batch.error_file_id),
    canRetry(batch) && batch.request_counts.failed > 0 && button("Retry", "retryBatch", id),
    isOpen(batch) && toggle("pause", paused ? "Resume" : "Pause", "changeBatch", id, { paused: !paused }),
    isOpen(batch) && button("Cancel", "cancelBatch", id),
  ];
}

function moveForm(batch, models) {
  const others = models.filter((name) => name !== batch.model);
  // A batch that stayed pinned would wait for its old weights, which the other model does not have.
  return others.length > 0 && form("Move", ["moveBatch", batch.id],
    field("Move the waiting lines to", select("model", others)),
    batch.pin_weights && checkbox("and unpin its weights", "unpin", true));
}

function causesCard(batch) {
  const { id, cut_off: cutOff, failures } = batch, title = "Lines without a full answer";
  if (!cutOff) return card(title, hint("They were not counted, because an earlier release ran this batch."));
  const causes = failures.map((cause) => ({
    ...cause,
    label: NOT_RUN.get(cause.code) ?? cause.code,
    // The service counts rare codes together as "other", which is not the code of any line.
    filters: cause.code === "other" ? { status: "failed" } : { error_code: cause.code },
  }));
  if (cutOff.count) causes.push({ ...cutOff, label: "cut off by a token limit", filters: { cut_off: true } });
  const columns = {
    Cause: (cause) => anchor(cause.label, addressOf("batches", id, cause.filters)),
    Lines: (cause) => number(cause.count),
    First: ({ example }) => example && anchor(String(example.custom_id), addressOf("jobs", example.job_id)),
    Message: ({ example }) => example?.message,
  };
  return causes.length > 0 && card(title,
    table(causes, columns, "", (cause) => cause.label),
    cutOff.count > 0 && canRetry(batch) && form("Retry with this limit", ["retryBatch", id],
      field("Max tokens", input("limit", { type: "number", min: 1, required: true }))));
}
