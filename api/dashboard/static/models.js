// The views of the model list and of a single model, which an admin can retire.

import { addressOf } from "./address.js";
import { anchor, card, digest, facts, hint, node, status, table, waitReason, warning } from "./dom.js";
import { number } from "./format.js";
import { checkbox, field, form, select } from "./forms.js";
import { routeCard, routeForm, sharesText } from "./routes.js";

// Listing the models counts their backlogs, so the menus of other pages reuse the list for this long.
const REUSE_SECONDS = 30;

// The list includes routes, and the models that take no new jobs but still have work.
async function fetchModels(session) {
  const { data } = await session.get("v1/models", { include_closed: true });
  session.lastModels = { data, at: session.now };
  return data;
}

// A route may have the name of a model, and the entry then stands for both.
const isModel = ({ shares, fingerprints, workers, backlog }) => !shares || fingerprints.length + workers + backlog > 0;

// `open` has the names that a new job may use, and `all` has the models that existing jobs may be on.
export async function modelNames(session) {
  const { data, at } = session.lastModels ?? {};
  const models = data?.length && session.now - at < REUSE_SECONDS ? data : await fetchModels(session);
  return {
    open: models.filter(({ state }) => state === "open").map(({ id }) => id),
    defaultForChat: models.find((model) => model.default_for.includes("/v1/chat/completions"))?.id,
    all: models.filter(isModel).map(({ id }) => id),
  };
}

export async function modelList(session) {
  const isAdmin = session.viewer.is_admin;
  const [models, routes] = await Promise.all([fetchModels(session), isAdmin && session.get("v1/routes")]);
  const columns = {
    Model: ({ id }) => anchor(id, addressOf("models", id)),
    State: (model) => [status(model.state), waitReason(model)],
    ...(isAdmin && { Source: (model) => model.source }),
    Revision: (model) => digest(model.revision),
    Weights: (model) => [weightsOf(model), model.shares && node("div", {}, `Route: ${sharesText(model.shares)}`)],
    ...(isAdmin && {
      Workers: (model) => isModel(model) && number(model.workers),
      Backlog: (model) => isModel(model) && number(model.backlog),
    }),
  };
  return [
    card("Models", table(models, columns, "No model is known. Start a worker.")),
    isAdmin && [routes.data.map(routeCard), card("New route", routeForm(models))],
  ];
}

export async function modelDetails(session, { id }) {
  const models = await fetchModels(session), isAdmin = session.viewer.is_admin;
  const model = models.find((each) => each.id === id);
  if (!model) return card(id, hint("There is no such model. It may have been retired."));
  const route = model.shares && sharesText(model.shares);
  return [
    card(model.id,
      facts({
        State: status(model.state),
        "Waits because": waitReason(model),
        Source: model.source,
        Revision: model.revision,
        Weights: model.fingerprints.length > 1 ? weightsOf(model) : model.fingerprint,
        Route: route && isAdmin ? anchor(route, addressOf("routes", id)) : route,
        Workers: isModel(model) && number(model.workers),
        Backlog: isModel(model) && number(model.backlog),
      })),
    model.fingerprints.length > 1 && warning("Its workers have different weights, so its answers may differ."),
    isAdmin && isModel(model) && retireCard(model, models),
  ];
}

function weightsOf({ fingerprint, fingerprints }) {
  if (fingerprints.length < 2) return digest(fingerprint);
  return node("div", { class: "warn" }, "mixed:", fingerprints.map((each) => [" ", digest(each)]));
}

function retireCard({ id, backlog }, models) {
  const others = models.filter((other) => other.id !== id && other.state === "open" && !other.shares);
  const choices = [
    ...others.map((other) => [{ move_to: other.id }, `Move it to ${other.id}`]),
    [{ cancel: true }, "Cancel it"],
  ].map(([parameters, label]) => [JSON.stringify(parameters), label]);
  const work = select("work", [["", "Choose, or wait for it to finish"], ...choices]);
  const consent = checkbox("Only a new process can serve it again", "consent", false);
  for (const control of [work, consent.querySelector("input")]) control.required = true;
  return card("Retire",
    hint("A retired model takes no new jobs. Its results and its usage are kept."),
    form("Retire this model", ["retireModel", id],
      backlog > 0 && field(`Its unfinished work (${number(backlog)})`, work), consent));
}
