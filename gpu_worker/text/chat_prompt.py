"""Writes a conversation's prompt, with the model's reasoning turned on or off as is needed."""

from collections.abc import Callable
from functools import partial

from gpu_worker.text import harmony
from gpu_worker.text.harmony import HarmonyFormat, HarmonyPlan
from gpu_worker.text.images import ConversationImages
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.reasoning import (
    UNLIMITED,
    AnswerNeeds,
    ReasoningPlan,
    asked_budget,
    asked_effort,
)
from gpu_worker.text.tool_calls import HARMONY
from jobs.model.bodies.conversation import Conversation, ReasoningOptions


def write_prompt(
    model: LoadedModel,
    conversation: Conversation,
    images: ConversationImages,
    options: ReasoningOptions,
    answer: AnswerNeeds,
    max_tokens_after: Callable[[list[int]], int],
    created_at: float,
    limit: int | None = None,
) -> tuple[list[int], ReasoningPlan | HarmonyPlan | None]:
    """Return the prompt's tokens, and a plan if the model may reason after them.

    Raise RequestError if the prompt is clearly beyond `limit` tokens, by default `max_length`.
    """
    tokenizer = model.tokenizer
    encode = partial(tokenizer.encode_chat, limit=limit or model.max_length)

    def render(**switch: bool | str) -> str:
        variables = switch | conversation.variables
        switched = conversation._replace(variables=variables)
        return images.expand(tokenizer.template.render(switched, created_at))

    if isinstance(known := model.reasoning_format, HarmonyFormat):
        return _write_harmony(
            model, known, conversation, options, answer, max_tokens_after, render, encode
        )
    # A request that sets the template's own switch has chosen, so the default does not apply.
    has_switched_on = conversation.variables.get("enable_thinking") is True
    is_overruled = has_switched_on and model.reasoning_effort == "none"
    asked = asked_budget(options, None if is_overruled else model.reasoning_effort)
    # A model may reason though nothing in its files shows it, so a budget is taken as a sign too.
    if not (form := known or (asked is not None and model.usual_reasoning_format)):
        return encode(render()), None
    text = render() if asked is None else render(enable_thinking=asked > 0)
    tokens = encode(text)
    if (is_open := form.is_open_after(text, conversation)) is False:
        return tokens, None
    max_tokens = max_tokens_after(tokens)
    budget = min(UNLIMITED if asked is None else asked, max_tokens - answer.room(max_tokens))
    if budget >= form.min_budget:
        return tokens, ReasoningPlan(form, bool(is_open), budget, answer.has_rules)
    # Models answer best without reasoning if their template turns it off. Failing that, the
    # reasoning is closed as soon as it is open.
    text = render(enable_thinking=False)
    if (is_open := form.is_open_after(text, conversation)) is None:
        return encode(text), ReasoningPlan(form, False, 0, answer.has_rules)
    return encode(text + is_open * (form.forced_closing + form.separator)), None


def _write_harmony(
    model: LoadedModel,
    form: HarmonyFormat,
    conversation: Conversation,
    options: ReasoningOptions,
    answer: AnswerNeeds,
    max_tokens_after: Callable[[list[int]], int],
    render: Callable[..., str],
    encode: Callable[[str], list[int]],
) -> tuple[list[int], HarmonyPlan | None]:
    """gpt-oss has an effort in its prompt, and no switch, so an empty analysis turns it off."""
    default = None if "reasoning_effort" in conversation.variables else model.reasoning_effort
    asked, effort = asked_budget(options, default), asked_effort(options, default)
    # A budget overrides an effort of none, so the template's default then holds.
    effort = "none" if asked == 0 else None if effort == "none" else effort
    text = render(reasoning_effort=harmony.TEMPLATE_EFFORTS[effort]) if effort else render()
    tokens = encode(text)
    if conversation.ending == "in_message":
        return tokens, None
    tools, has_headers = conversation.tools, model.tokenizer.template.call_format is HARMONY
    must_call = has_headers and tools.is_required
    may_call = has_headers and not must_call
    functions = frozenset(function.name for function, _ in tools.allowed if may_call)
    max_tokens, has_role = max_tokens_after(tokens), text.endswith(harmony.ROLE)
    budget = min(UNLIMITED if asked is None else asked, max_tokens - answer.room(max_tokens))
    if budget < form.min_budget:
        text += ("" if has_role else harmony.ROLE) + harmony.NO_ANALYSIS
        if not functions:
            return encode(text if must_call else text + harmony.FINAL_HEADER), None
        tokens, has_role, budget = encode(text), True, 0
        max_tokens = max_tokens_after(tokens)
    return tokens, HarmonyPlan(form, has_role, budget, max_tokens, answer, functions, must_call)
