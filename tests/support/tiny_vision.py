"""Real vision models with random weights, each with its own processor, and images to give them."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, BaseImageProcessor

from tests.support.architectures import save_tiny
from tests.support.engines import outputs_of
from tests.support.tiny_model import save_tokenizer

FIRST = 259  # The special tokens of each model are numbered from here.
TEXT = {"vocab_size": 320}
TOWER = {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_IDS = {
    "image_token_id": FIRST,
    "vision_start_token_id": FIRST + 1,
    "video_token_id": FIRST + 3,
}
QWEN_IMAGES = {"patch_size": 8, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 20}


def _qwen(processor, text, vision):
    return {
        "tokens": QWEN_TOKENS,
        "marker": QWEN_MARKER,
        "config": QWEN_IDS
        | {"text_config": TEXT | text, "vision_config": {"depth": 2, "patch_size": 8} | vision},
        "images": ("Qwen2VLImageProcessorPil", QWEN_IMAGES),
        "processor": (processor, {}),
    }


CASES = {
    "gemma3": {
        "tokens": GEMMA_TOKENS,
        "marker": "<boi>",
        "config": {
            "text_config": TEXT | WINDOWED,
            "vision_config": TOWER,
            "image_token_index": FIRST,
            "mm_tokens_per_image": 16,
        },
        "images": ("Gemma3ImageProcessorPil", {"size": {"height": 32, "width": 32}}),
        "processor": ("Gemma3Processor", {"image_seq_length": 16}),
    },
    "gemma4": {
        "tokens": GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<a>", "eoa_token": "<z>"},
        "marker": "<soft>",
        "config": {
            "text_config": TEXT
            | WINDOWED
            | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 320},
            "vision_config": transformers.Gemma4VisionConfig(
                hidden_size=32,
                intermediate_size=48,
                num_hidden_layers=2,
                num_attention_heads=2,
                num_key_value_heads=2,
                head_dim=16,
            ),
            "image_token_id": FIRST,
        },
        "images": ("Gemma4ImageProcessorPil", {"max_soft_tokens": 70}),
        "processor": (
            "Gemma4Processor",
            {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()},
        ),
    },
    "llava": {
        "tokens": ["<image>"],
        "marker": "<image>",
        "config": {"text_config": TEXT, "vision_config": TOWER, "image_token_index": FIRST},
        "images": ("CLIPImageProcessorPil", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        "processor": (
            "LlavaProcessor",
            {
                "patch_size": 8,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
        ),
    },
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor",
        {"rope_parameters": MROPE},
        {"window_size": 32, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen(
        "Qwen3VLProcessor", {"rope_parameters": MROPE}, {"deepstack_visual_indexes": [0, 1]}
    ),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor", {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}, {}
    ),
}


def save_vision_model(folder, model_type):
    """Save a model, and return a function that gives transformers' greedy answer to messages."""
    case = CASES[model_type]
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
        "{% elif m.role != 'system' %}" + case["marker"] + "{% endif %}{% endfor %}{% endif %}"
        "<|end|>{% endfor %}assistant: "
    )
    named = case["tokens"] if isinstance(case["tokens"], dict) else {}
    save_tokenizer(folder, template, special_tokens=named.values() or case["tokens"])
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    tokenizer.pad_token = "<s>"
    model = save_tiny(folder, model_type, AutoModelForImageTextToText, **case["config"])
    (images, sizes), (name, settings) = case["images"], case["processor"]
    # A real video processor would need torchvision.
    own = getattr(transformers, name)
    lenient = type(name, (own,), {"check_argument_for_proper_class": lambda *_: None})
    parts = {"image_processor": getattr(transformers, images)(**sizes), "tokenizer": tokenizer}
    if "video_processor" in own.get_attributes():
        parts["video_processor"] = BaseImageProcessor()
    processor = lenient(**parts, **settings, chat_template=template)
    processor.save_pretrained(folder)
    return lambda parts, length: greedy_answer(model, processor, parts, length)


@torch.inference_mode()
def greedy_answer(model, processor, parts, length):
    """Return the prompt's tokens, and the answer's tokens with their log probabilities."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    messages = [{"role": "user", "content": content}]
    images = [p for p in parts if not isinstance(p, str)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=False,
        return_tensors="pt",
    )
    limits = {"max_new_tokens": length, "eos_token_id": -1, "do_sample": False}
    result = model.generate(**inputs, **limits, output_logits=True, return_dict_in_generate=True)
    logprobs = [logits[0].log_softmax(-1).max().item() for logits in result.logits]
    return inputs["input_ids"][0].tolist(), result.sequences[0, -length:].tolist(), logprobs


def noise_image(seed, width=64, height=48):
    pixels = np.random.default_rng(seed).integers(
        256, size=(height // 8, width // 8, 3), dtype=np.uint8
    )
    return Image.fromarray(pixels).resize((width, height))


def file_of(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def asking(*parts, **fields):
    """Return a chat's body. A part is a text, a Pillow image, a file's bytes or a whole part."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str)
        else part if isinstance(part, dict)
        else image_part(data_url(part if isinstance(part, bytes) else file_of(part)))
        for part in parts
    ]  # fmt: skip
    greedy = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": content}], **greedy, **fields}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def assert_same_as_transformers(served, oracle, prompts, length=6):
    requests = [
        served.begin(asking(*p, max_tokens=length, logprobs=True)).requests[0] for p in prompts
    ]
    for parts, request, outputs in zip(
        prompts, requests, outputs_of(served.engine, requests), strict=True
    ):
        prompt, tokens, logprobs = oracle(parts, length)
        assert (request.prompt, [output.token for output in outputs]) == (prompt, tokens)
        assert [o.logprobs[0].logprob for o in outputs] == pytest.approx(logprobs, abs=1e-3)
