// Builds forms and their fields. Autocomplete is off, or the browser would offer one tenant's entries to the next.

import { node } from "./dom.js";

// Submitting the form runs a handler of actions.js. `action` holds the handler's name and its arguments.
export function form(label, action, ...fields) {
  return node("form", { autocomplete: "off", "data-submit": JSON.stringify(action), "data-key": action[0] },
    fields, node("button", { class: "primary" }, label));
}

// A change to one of these fields puts their values in the address.
export const filterForm = (...fields) => node("form", { autocomplete: "off", role: "search" }, fields);

export function field(label, control, width = null) {
  return node("label", { class: width, "data-key": control.name }, node("span", {}, label), control);
}

export const input = (name, attributes) => node("input", { name, ...attributes });

export const checkbox = (label, name, checked) =>
  node("label", { class: "checkbox" }, input(name, { type: "checkbox", value: "true", checked }), label);

// Each choice is a value, or a pair of a value and its label. A chosen value is always among the options, because
// the address may name one that the service no longer lists.
export function select(name, choices, chosen = null) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  if (chosen && !pairs.some(([value]) => value === chosen)) pairs.push([chosen, chosen]);
  return node("select", { name }, pairs.map(([value, label]) =>
    node("option", { value, selected: value === chosen, "data-key": value }, label)));
}

export const searchFilter = (filters, placeholder) =>
  field("Search", input("search", { type: "search", placeholder, value: filters.search }), "wide");

export const choiceFilter = (filters, label, name, choices) =>
  field(label, select(name, [["", "any"], ...choices], filters[name]));

export const statusFilter = (filters, statuses) =>
  choiceFilter(filters, "Status", "status", statuses.map((name) => [name, name.replace("_", " ")]));

// A field that the user has touched ignores its default value, so it is set when Back or a link changes the filters.
export function showFilters(view, filters) {
  for (const control of view.querySelectorAll("[role=search] [name]")) {
    const value = filters[control.name] ?? "";
    if (control.type === "checkbox") control.checked = !!value;
    else if (control.value !== value) control.value = value;
  }
}
