"""Writes a conversation's prompt, with the model's reasoning turned on or off as is needed."""

from collections.abc import Callable
from dataclasses import dataclass

from gpu_worker.text import harmony
from gpu_worker.text.harmony import HarmonyFormat, HarmonyPlan
from gpu_worker.text.images import ConversationImages
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.reasoning import (
    UNLIMITED,
    AnswerNeeds,
    ReasoningFormat,
    ReasoningPlan,
    asked_budget,
    asked_effort,
)
from gpu_worker.text.tool_calls import HARMONY
from jobs.model.bodies.conversation import Conversation, ReasoningOptions


@dataclass(frozen=True, kw_only=True)
class ChatPromptWriter:
    model: LoadedModel
    conversation: Conversation
    images: ConversationImages
    options: ReasoningOptions
    answer: AnswerNeeds
    # This returns how many tokens may be generated after a prompt, reasoning included.
    max_tokens_after: Callable[[list[int]], int]
    created_at: float
    # A prompt that is clearly longer than this many tokens raises RequestError.
    max_prompt_tokens: int

    def write(self) -> tuple[list[int], ReasoningPlan | HarmonyPlan | None]:
        """Return the prompt's tokens, and a plan if the model may reason after them."""
        form = self.model.reasoning_format
        if isinstance(form, HarmonyFormat):
            return self._write_harmony(form)
        return self._write_tagged(form)

    def _write_tagged(
        self, known: ReasoningFormat | None
    ) -> tuple[list[int], ReasoningPlan | None]:
        model, conversation, has_rules = self.model, self.conversation, self.answer.has_rules
        # A request that sets the template's own switch has chosen, so the default does not apply.
        has_switched_on = conversation.variables.get("enable_thinking") is True
        is_overruled = has_switched_on and model.reasoning_effort == "none"
        asked = asked_budget(self.options, None if is_overruled else model.reasoning_effort)
        # A model may reason though nothing in its files shows it, so a budget is a sign of it too.
        if not (form := known or (asked is not None and model.usual_reasoning_format)):
            return self._encode(self._render()), None
        text = self._render() if asked is None else self._render(enable_thinking=asked > 0)
        tokens = self._encode(text)
        if (is_open := form.is_open_after(text, conversation)) is False:
            return tokens, None
        budget = self._budget(asked, self.max_tokens_after(tokens))
        if budget >= form.min_budget:
            return tokens, ReasoningPlan(form, bool(is_open), budget, has_rules)
        # Models answer best without reasoning if their template turns it off. Failing that, the
        # reasoning is closed as soon as it is open.
        text = self._render(enable_thinking=False)
        if (is_open := form.is_open_after(text, conversation)) is None:
            return self._encode(text), ReasoningPlan(form, False, 0, has_rules)
        return self._encode(text + form.forced_closing + form.separator if is_open else text), None

    def _write_harmony(self, form: HarmonyFormat) -> tuple[list[int], HarmonyPlan | None]:
        """gpt-oss has an effort in its prompt, and no switch, so an empty analysis turns it off."""
        model, conversation = self.model, self.conversation
        default = None if "reasoning_effort" in conversation.variables else model.reasoning_effort
        asked, effort = asked_budget(self.options, default), asked_effort(self.options, default)
        # A budget overrides an effort of none, so the template's default then holds.
        effort = "none" if asked == 0 else None if effort == "none" else effort
        variables = {"reasoning_effort": harmony.TEMPLATE_EFFORTS[effort]} if effort else {}
        text = self._render(**variables)
        tokens = self._encode(text)
        if conversation.ending == "in_message":
            return tokens, None
        tools, has_headers = conversation.tools, model.tokenizer.template.call_format is HARMONY
        must_call = has_headers and tools.is_required
        may_call = has_headers and not must_call
        functions = frozenset(function.name for function, _ in tools.allowed if may_call)
        max_tokens, has_role = self.max_tokens_after(tokens), text.endswith(harmony.ROLE)
        if (budget := self._budget(asked, max_tokens)) < form.min_budget:
            text += ("" if has_role else harmony.ROLE) + harmony.NO_ANALYSIS
            if not functions:
                return self._encode(text if must_call else text + harmony.FINAL_HEADER), None
            tokens, has_role, budget = self._encode(text), True, 0
            max_tokens = self.max_tokens_after(tokens)
        plan = HarmonyPlan(form, has_role, budget, max_tokens, self.answer, functions, must_call)
        return tokens, plan

    def _budget(self, asked: int | None, max_tokens: int) -> int:
        """Return the most tokens that the reasoning may have."""
        spare = max_tokens - self.answer.reserved_tokens(max_tokens)
        return min(UNLIMITED if asked is None else asked, spare)

    def _render(self, **defaults: bool | str) -> str:
        """Render the prompt with these template variables, unless the request sets its own."""
        conversation = self.conversation._replace(variables=defaults | self.conversation.variables)
        prompt = self.model.tokenizer.template.render(conversation, self.created_at)
        return self.images.expand(prompt)

    def _encode(self, text: str) -> list[int]:
        return self.model.tokenizer.encode_chat(text, self.max_prompt_tokens)
