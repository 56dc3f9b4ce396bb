"""A real transformer that reasons, with weights that are set so that its words are known.

Its next token depends only on the last one. After its reasoning it answers "yes". Where it wants to
begin reasoning, its second choice is "no", as with a real model whose grammar starts too early.
"""

from itertools import pairwise

import torch
from transformers import AutoTokenizer

from tests.support import tiny_model

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
REASONING, ANSWER = "Hm,abcdfgijklpqrtuvwxz!", "yes"
TURNS = (
    "{% if tools %}{{ tools | tojson }} Call in <tool_call></tool_call>{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# The model decides to reason, unless the template's switch is off. Qwen3 and SmolLM3 work so.
WITH_SWITCH = TURNS + "{% if enable_thinking is false %}<think></think>\n\n{% endif %}"
# The prompt always opens the reasoning, as DeepSeek-R1's does.
OPEN = TURNS + "<think>"
NO_SWITCH = TURNS + "{# </think> #}"


def save(folder):
    tiny_model.save_tokenizer(folder, WITH_SWITCH, TAGS)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = tiny_model.save_weights(folder, vocab_size=len(tokenizer), num_hidden_layers=1)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight

    def teach(text, strength):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        for token, following in pairwise(tokens):
            head[following] += strength * embeddings[token] / embeddings[token].norm()

    with torch.no_grad():
        layer = model.model.layers[0]
        for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, head):
            weight.zero_()
        model.model.norm.weight.fill_(1)
        teach(f":<think>{REASONING}</think>\n{ANSWER}</s>", 4)
        teach(":no</s>", 3)
    model.save_pretrained(folder)
    return folder
