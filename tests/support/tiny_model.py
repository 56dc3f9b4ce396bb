"""A real model with random weights, small enough to load and run in milliseconds."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<s>", "</s>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# These templates ask for tool calls in the formats of Hermes, Llama 3 and Mistral.
HERMES_TEMPLATE = (
    "{% if tools %}system: {{ tools | tojson }} Call in <tool_call></tool_call><|end|>{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "assistant{{ mood }}: "
)
LLAMA_3_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}{{ m.content }}<|end|>{% endfor %}"
)
MISTRAL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
)
# These are settings for `save_weights`. Few heads make Triton's interpreter faster.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64, "pad_token_id": 0}
WITH_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 2}
WITH_EXPERTS |= {"moe_intermediate_size": 64, "norm_topk_prob": True}
WINDOWED = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5}
WINDOWED |= {"max_window_layers": 1}


def save_weights(folder, *, model_type="llama", max_shard_size="1GB", **overrides):
    settings = {
        "vocab_size": 256 + len(SPECIAL),
        "hidden_size": 96,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        # The weights are large enough for the context to affect the output.
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(_config(model_type, settings | overrides)).eval()
    # Norm weights and biases get random values. With the default ones and zeros, an engine that
    # ignored them would still pass the tests.
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        elif "bias" in name:
            torch.nn.init.normal_(weight, std=0.5)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def _config(model_type, settings):
    if model_type != "gemma3":
        return AutoConfig.for_model(model_type, **settings)
    vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    return AutoConfig.for_model(
        model_type, text_config=settings, vision_config=vision, mm_tokens_per_image=4
    )


def save_tokenizer(folder, chat_template=TEMPLATE, added_tokens=(), special_tokens=(), merges=()):
    """Save a tokenizer that prepends a BOS token and has one token per byte, plus any merges.

    Every character outside ASCII is therefore split across tokens.
    """
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + list(map("".join, merges))
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.add_special_tokens([*SPECIAL, *special_tokens])
    tokenizer.add_tokens(list(added_tokens))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)
