"""Compares the current code's API and output with a release's, and lists the breaking changes.

An addition, such as a new field, is not a breaking change.
"""

import json
import math
import re
from operator import ge, le

from prometheus_client.parser import text_string_to_metric_families

# The last digits of a log probability depend on the processor.
FLOAT_TOLERANCE = 5e-4
PROSE = {"title", "summary", "description", "example", "tags"}
# Each of these JSON schema keywords maps to a function of (new bound, old bound), which returns
# whether the new bound is at least as loose as the old.
BOUNDS = dict.fromkeys(["minimum", "exclusiveMinimum", "minLength", "minItems"], le)
BOUNDS |= dict.fromkeys(["maximum", "exclusiveMaximum", "maxLength", "maxItems"], ge)


def changed_values(old, new, where=""):
    """Yield each difference between two JSON values, except for keys that only `new` has."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from changed_values(value, new[key], f"{where} > {key}")
            else:
                yield f"{where} > {key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from changed_values(old_item, new_item, f"{where} > {index}")
    elif isinstance(old, float) and type(new) in (int, float):
        if not math.isclose(old, new, rel_tol=0, abs_tol=FLOAT_TOLERANCE):
            yield f"{where} was {old}, and is {new}"
    elif type(old) is not type(new) or old != new:
        yield f"{where} was {old!r}, and is {new!r}"


def without_prose(value):
    """Return an OpenAPI document or schema without its descriptive text, which may change."""
    if isinstance(value, list):
        return [without_prose(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if key == "properties":
            kept[key] = {name: without_prose(schema) for name, schema in item.items()}
        elif key not in PROSE:
            kept[key] = item if key == "default" else without_prose(item)
    return kept


def describe_api(document):
    """Reduce an OpenAPI document to its operations and its components."""
    operations = {
        f"{method.upper()} {path}": _describe_operation(operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    return without_prose({"operations": operations, "schemas": document["components"]["schemas"]})


def _describe_operation(operation):
    inputs = {f"{each['in']} {each['name']}": each for each in operation.get("parameters", [])}
    body = operation.get("requestBody", {})
    for media_type, content in body.get("content", {}).items():
        inputs[f"body {media_type}"] = body | content
    responses = {
        f"{status} {media_type}": content.get("schema", {})
        for status, response in operation["responses"].items()
        for media_type, content in response.get("content", {"": {}}).items()
    }
    return {
        "operationId": operation["operationId"],
        "security": operation.get("security", []),
        "request": {
            "properties": {name: each["schema"] for name, each in inputs.items()},
            "required": [name for name, each in inputs.items() if each.get("required")],
        },
        "responses": {"properties": responses},
    }


def describe_metrics(scrape):
    """Return each metric's type, and the values that each of its labels has in the scrape."""
    metrics = {}
    for family in text_string_to_metric_families(scrape):
        labels = {}
        for sample in family.samples:
            for name, value in sample.labels.items():
                labels.setdefault(name, {})[value] = None
        name = f"{family.name}_total" if family.type == "counter" else family.name
        metrics[name] = {"type": family.type, "labels": {k: list(v) for k, v in labels.items()}}
    return metrics


def broken_metrics(old, new):
    for name, metric in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        yield from changed_values(metric["type"], new[name]["type"], f"{name} > type")
        for label, values in metric["labels"].items():
            if missing := set(values) - set(new[name]["labels"].get(label, [])):
                yield f"{name} > {label} has lost {sorted(missing)}"


def broken_operations(old_api, new_api):
    for route, old in old_api["operations"].items():
        if (new := new_api["operations"].get(route)) is None:
            yield f"{route} is gone"
            continue
        for key in ("operationId", "security"):
            yield from changed_values(old[key], new[key], f"{route} > {key}")
        yield from broken_schema(old["request"], new["request"], route)
        yield from broken_schema(old["responses"], new["responses"], route, is_response=True)


def broken_components(old_api, new_api):
    old, new = old_api["schemas"], new_api["schemas"]
    operations = old_api["operations"].values()
    in_responses = _referenced([operation["responses"] for operation in operations], old)
    for name, schema in old.items():
        if name in new:
            yield from broken_schema(schema, new[name], name, is_response=name in in_responses)
        else:
            yield f"{name} is gone"


def _referenced(value, components):
    """Return the names of the components that a value refers to, directly or indirectly."""
    found, unread = set(), [value]
    while unread:
        names = set(re.findall(r'"#/components/schemas/(.+?)"', json.dumps(unread.pop())))
        unread += [components[name] for name in names - found]
        found |= names
    return found


def broken_schema(old, new, where, *, is_response=False):
    """Yield each way in which a JSON schema breaks the promises of its older version.

    The new schema must allow every value that the old one allows, with the same defaults. A request
    may not require more fields, and a response may not omit a field or give it another type.
    """
    for key in ("default", "env"):
        if key in old and (key not in new or any(changed_values(old[key], new[key]))):
            yield f"{where} > {key} was {old[key]!r}, and is {new.get(key, 'not set')!r}"
    new_forms = _forms(new)
    for old_form in _forms(old):
        attempts = [list(_broken_form(old_form, form, where, is_response)) for form in new_forms]
        yield from min(attempts, key=len)
    old_types = {form.get("type") for form in _forms(old)}
    if is_response and old and (added := {form.get("type") for form in new_forms} - old_types):
        yield f"{where} may also be of type {added}"


def _forms(schema):
    """Return the alternatives that a schema allows."""
    return (
        [form for each in schema["anyOf"] for form in _forms(each)]
        if "anyOf" in schema
        else [schema]
    )


def _broken_form(old, new, where, is_response):
    for key in ("$ref", "type", "format", "pattern"):
        is_looser = key not in new or (old.get(key), new[key]) == ("integer", "number")
        if old.get(key) != new.get(key) and (is_response or not is_looser or key == "$ref"):
            yield f"{where} > {key} was {old.get(key)!r}, and is {new.get(key)!r}"
    for key, is_as_loose in BOUNDS.items():
        if key in new and not (key in old and is_as_loose(new[key], old[key])):
            yield f"{where} > {key} was {old.get(key)}, and is {new[key]}"
    old_values, new_values = _allowed_values(old), _allowed_values(new)
    if new_values and not (old_values and all(value in new_values for value in old_values)):
        yield f"{where} allowed {old_values or 'any value'}, and allows {new_values}"

    old_required, new_required = set(old.get("required", [])), set(new.get("required", []))
    if is_response and (names := old_required - new_required):
        yield f"{where} may omit {sorted(names)}"
    if not is_response and (names := new_required - old_required):
        yield f"{where} also requires {sorted(names)}"

    for group in ("properties", "patternProperties"):
        for name, field in old.get(group, {}).items():
            if name in new.get(group, {}):
                at = f"{where} > {name}"
                yield from broken_schema(field, new[group][name], at, is_response=is_response)
            else:
                yield f"{where} > {name} is gone"
    for key in ("items", "additionalProperties"):
        old_inner, new_inner = _inner_schema(old, key), _inner_schema(new, key)
        if old_inner is False:
            continue
        if new_inner is False:
            yield f"{where} refuses {key}"
        elif old_inner or new_inner:
            at = f"{where} > {key}"
            yield from broken_schema(old_inner, new_inner, at, is_response=is_response)


def _inner_schema(schema, key):
    """Return the schema under `key`: {} if it allows any value, and False if it allows none."""
    inner = schema.get(key, True)
    return {} if inner is True else inner


def _allowed_values(schema):
    return [schema["const"]] if "const" in schema else schema.get("enum")
