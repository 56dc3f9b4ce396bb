"""A real Llama with random weights, small enough to load and run in milliseconds."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<s>", "</s>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_weights(folder, *, max_shard_size="1GB", **overrides):
    settings = {
        "vocab_size": 256 + len(SPECIAL),
        "hidden_size": 96,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "initializer_range": 0.15,  # large enough for the context to matter
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides)).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # all ones would hide a norm's weight being left out
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def save_tokenizer(folder, chat_template=TEMPLATE):
    """One token a byte, so that every character outside ASCII is split. It adds a BOS."""
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)
