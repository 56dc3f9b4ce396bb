// The form that uploads a batch file and runs it.

import { addressOf } from "./address.js";
import { card, hint } from "./dom.js";
import { checkbox, field, form, input, select } from "./forms.js";

const ENDPOINTS = ["chat/completions", "completions", "embeddings", "responses", "rerank", "classify"]
  .map((name) => `/v1/${name}`);
const NAMES_SHOWN = 3;

export function uploadForm(modelNames) {
  return card("New batch",
    form("Upload and run", ["upload"],
      field("Batch file", input("file", { type: "file", required: true }), "wide"),
      field("Endpoint", select("endpoint", ENDPOINTS)),
      field("Model", select("model", [["", "As in each line"], ...modelNames])),
      checkbox("Pin weights", "pin", false)),
    hint("A file that names only models that are not served here runs on the default model."));
}

export async function upload({ session, values: { file, endpoint, model, pin }, key }) {
  const substitute = model ? null : await substituteModel(session, file, endpoint);
  const content = new FormData();
  content.set("purpose", "batch");
  content.set("file", file);
  const { id } = await session.post("v1/files", content, key);
  const request = { input_file_id: id, endpoint, model: model || substitute?.model, pin_weights: !!pin };
  const batch = await session.post("v1/batches", request, key);
  return { goTo: addressOf("batches", batch.id), notice: substitute?.notice };
}

// A file that was written for another service names that service's models, so every line of it would fail.
async function substituteModel(session, file, endpoint) {
  const { data: models } = await session.get("v1/models");
  // If the file cannot be read here, the service says what is wrong with it.
  const names = await onlyUnservedModels(file, models.map(({ id }) => id)).catch(() => []);
  if (names.length === 0) return null;
  const problem = `No model that the file names is served here (${names.slice(0, NAMES_SHOWN).join(", ")})`;
  const model = models.find((each) => each.default_for.includes(endpoint))?.id;
  if (!model) throw new Error(`${problem}. Choose a model to run it on.`);
  return { model, notice: `${problem}, so its lines run on ${model}.` };
}

// Return the models that the file names, or none as soon as one of its lines can run as it is.
async function onlyUnservedModels(file, served) {
  const names = new Set();
  for await (const line of linesOf(file)) {
    const body = bodyOf(line);
    if (!body) continue;
    if (typeof body.model !== "string" || served.includes(body.model)) return [];
    names.add(body.model);
  }
  return [...names];
}

function bodyOf(line) {
  try {
    return JSON.parse(line).body;
  } catch {
    return null;
  }
}

async function* linesOf(file) {
  const [first, second] = new Uint8Array(await file.slice(0, 2).arrayBuffer());
  const isGzip = first === 0x1f && second === 0x8b;
  const bytes = isGzip ? file.stream().pipeThrough(new DecompressionStream("gzip")) : file.stream();
  const reader = bytes.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = chunk.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
  yield unfinished;
}
