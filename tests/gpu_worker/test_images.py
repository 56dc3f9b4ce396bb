"""Vision models give transformers' answers, and an image is never confused with another."""

import struct
import threading
import zlib
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from gpu_worker.engine.adapter.vision import BackendAttention
from gpu_worker.engine.backends.cpu.backend import CpuBackend
from gpu_worker.engine.errors import RequestError
from gpu_worker.engine.image_files import decode, read_size
from gpu_worker.text import image_urls
from gpu_worker.text.image_urls import ImageLoader
from jobs.model.bodies.chat import ChatBody
from jobs.webhooks.guard import AddressGuard
from tests.support.answers import run_on
from tests.support.engines import long_except, outputs_of
from tests.support.served_model import ServedModel
from tests.support.tiny_vision import (
    CASES,
    asking,
    assert_same_as_transformers,
    data_url,
    file_of,
    greedy_answer,
    image_part,
    noise_image,
    save_vision_model,
)

FIRST, SECOND, TALL = noise_image(0), noise_image(1), noise_image(2, 40, 96)
QUICK = [("gemma3", "auto"), ("gemma4", "auto"), ("qwen3_vl", "auto"), ("qwen3_5", "auto")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model_type):
        return (folder := tmp_path_factory.mktemp("vision")), save_vision_model(folder, model_type)

    return save


@pytest.fixture
def model(saved):
    return ServedModel(saved("llava")[0])


@pytest.mark.parametrize(
    ("model_type", "backend"), long_except(QUICK, CASES, ["auto", "reference"])
)
def test_answers_are_those_of_transformers_when_batched_cut_and_cached(saved, model_type, backend):
    folder, oracle = saved(model_type)
    served = ServedModel(folder, backend=backend, max_batch_tokens=13, kv_cache_mb=32)
    prompts = [
        (FIRST, "What is it?"),
        ("No image",),
        ("Both: ", TALL, " and ", SECOND, "?"),
        (SECOND,),
    ]
    assert_same_as_transformers(served, oracle, prompts)
    assert_same_as_transformers(served, oracle, [(FIRST, "Who made it?"), (SECOND, "What is it?")])


@pytest.mark.parametrize(
    ("options", "keys", "is_ours"),
    [
        ({}, 20, True),
        ({"scale": 2.0, "attn_mask": None, "is_causal": False}, 20, True),
        ({"is_causal": True}, 20, False),
        ({"attn_mask": torch.eye(20, dtype=torch.bool)}, 20, False),
        ({}, 7, False),
    ],
)
def test_only_unmasked_self_attention_leaves_torch(monkeypatch, options, keys, is_ours):
    backend, (query, key, value) = CpuBackend(torch.float32), torch.randn(3, 1, 2, 20, 8)
    monkeypatch.setattr(backend, "attend_unmasked", Mock(wraps=backend.attend_unmasked))
    inputs = query, key[:, :, :keys], value[:, :, :keys]
    with BackendAttention(backend):
        actual = F.scaled_dot_product_attention(*inputs, **options)
    assert (actual - F.scaled_dot_product_attention(*inputs, **options)).abs().max() < 1e-4
    assert backend.attend_unmasked.called == is_ours


def test_a_window_wider_than_the_context_still_sees_images_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(CASES["gemma4"]["config"]["text_config"], "sliding_window", 256)
    oracle = save_vision_model(tmp_path, "gemma4")
    assert_same_as_transformers(ServedModel(tmp_path, max_context=200), oracle, [(FIRST, "Hi")])


@pytest.mark.long
def test_gemmas_images_are_seen_whole_by_the_triton_kernels(saved):
    folder, oracle = saved("gemma3")
    served = ServedModel(folder, backend="triton", cuda_graphs=False)
    assert "own decoder" in served.engine.describe()
    assert_same_as_transformers(served, oracle, [(FIRST, "Hi")], length=2)


@pytest.mark.long
def test_smolvlm_gives_transformers_greedy_tokens():
    served = ServedModel("HuggingFaceTB/SmolVLM-256M-Instruct", kv_cache_mb=200)
    oracle = AutoModelForImageTextToText.from_pretrained(served.folder, dtype="float32")
    processor = AutoProcessor.from_pretrained(served.folder)
    flag = Image.new("RGB", (400, 90), "red")
    flag.paste("blue", (0, 0, 130, 90))
    prompts = [(flag, "What colours are in this image?")]
    assert_same_as_transformers(
        served, lambda *a: greedy_answer(oracle, processor, *a), prompts, 16
    )


def test_requests_that_differ_only_in_their_image_share_no_page_after_it_and_no_answer(model):
    def ask(image):
        body = asking(
            "This text fills more than a page: ", image, " So does this one, easily.", logprobs=True
        )
        result = model.respond(body)
        cached = result["usage"]["prompt_tokens_details"]["cached_tokens"]
        return result["choices"][0]["logprobs"], cached

    (first, _), (second, cached), (again, reused) = ask(FIRST), ask(SECOND), ask(FIRST)
    image = model.begin(asking("This text fills more than a page: ", FIRST)).requests[0].images[0]
    assert cached == image.start // 16 * 16
    assert reused > image.start + image.length
    assert first == again != second
    assert len({ChatBody.read(asking(image)).fingerprint() for image in (FIRST, SECOND)}) == 2


def test_an_image_is_encoded_once_for_each_tenant(model, monkeypatch):
    tower, encoded = model.engine.images.tower, []
    encode = tower.encode
    monkeypatch.setattr(tower, "encode", lambda *given: encoded.append(1) or encode(*given))
    bodies = [asking(f"Question {n}: ", FIRST, n=2) for n in range(4)]
    outputs_of(model.engine, [request for body in bodies for request in model.begin(body).requests])
    assert len(encoded) == 1
    model.respond(bodies[0], tenant="other")
    assert len(encoded) == 2


def test_a_backlog_is_encoded_only_as_the_engine_has_room(saved):
    served = ServedModel(saved("llava")[0], max_batch_tokens=40)
    for seed in range(20):
        served.engine.add(served.begin(asking(noise_image(seed))).requests[0])
    served.engine.step()
    scheduler = served.engine.scheduler
    assert 1 <= len(scheduler.running + scheduler.waiting) <= 2


def test_an_answer_resumes_only_with_the_same_image(model):
    whole = model.respond(asking(FIRST))["choices"]
    run_on(model.engine, begun := model.begin(asking(FIRST)), steps=3)
    checkpoint = begun.take_checkpoint()
    assert model.begin(asking(FIRST), checkpoint=checkpoint).requests[0].generated
    assert model.respond(asking(FIRST), checkpoint=checkpoint)["choices"] == whole
    assert not model.begin(asking(SECOND), checkpoint=checkpoint).requests[0].generated


def test_responses_and_choices_and_token_counts_see_the_image(model):
    url, chat = data_url(file_of(FIRST)), model.begin(asking(FIRST, "Hi")).requests[0]
    parts = [
        {"type": "input_image", "image_url": url, "detail": "low"},
        {"type": "input_text", "text": "Hi"},
    ]
    (request,) = model.begin(
        {"input": [{"role": "user", "content": parts}]}, "/v1/responses"
    ).requests
    assert (request.prompt, request.images) == (chat.prompt, chat.images)
    assert (
        model.respond({"messages": asking(FIRST, "Hi")["messages"]}, "/tokenize")["tokens"]
        == chat.prompt
    )
    labelled = (
        model.respond(asking(i, choice=["a", "bc"], choice_probabilities=True))
        for i in (FIRST, SECOND)
    )
    assert len({result["choices"][0]["choice_probabilities"]["a"] for result in labelled}) == 2


def rotated_jpeg(image):
    (exif := Image.Exif())[0x0112] = 6
    return file_of(
        image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0
    )


def with_clear_left_half(image):
    clear = image.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 32, 48))
    return clear


def with_clear_16_bit_left_half(grey):
    values = np.asarray(grey).astype("<u2") * 257
    values[:, :32] = 1000
    return file_of(Image.fromarray(values), transparency=1000)


GREY, WHITE_LEFT = FIRST.convert("L"), FIRST.copy()
WHITE_LEFT.paste("white", (0, 0, 32, 48))


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        pytest.param(rotated_jpeg(FIRST), FIRST, id="rotated JPEG"),
        pytest.param(file_of(with_clear_left_half(FIRST)), WHITE_LEFT, id="clear PNG"),
        pytest.param(file_of(with_clear_left_half(FIRST), "GIF"), WHITE_LEFT, id="clear GIF"),
        pytest.param(file_of(GREY, "JPEG", quality=100), GREY, id="grey JPEG"),
        pytest.param(
            file_of(Image.fromarray(np.asarray(GREY).astype("<u2") * 257)), GREY, id="16 bits"
        ),
        pytest.param(
            with_clear_16_bit_left_half(GREY), WHITE_LEFT.convert("L"), id="clear 16 bits"
        ),
        pytest.param(file_of(FIRST, exif=b"Exif\0\0broken data"), FIRST, id="broken EXIF"),
        pytest.param(file_of(FIRST.convert("CMYK"), "JPEG", quality=100), FIRST, id="CMYK"),
        pytest.param(file_of(FIRST, "WEBP", lossless=True), FIRST, id="WebP"),
    ],
)
def test_an_ordinary_file_is_read_as_a_viewer_shows_it(file, shown):
    image = decode(file)
    assert (image.mode, image.size, read_size(file)) == ("RGB", shown.size, shown.size)
    assert np.abs(np.asarray(image, float) - np.asarray(shown.convert("RGB"))).mean() < 6


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        file_of(FIRST)[:12] + header + struct.pack(">I", zlib.crc32(header)) + file_of(FIRST)[33:]
    )


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([FIRST, b"<html>Not found</html>"], "Image 2 is not a JPEG, PNG, WebP or GIF"),
        ([b""], "Image 1 is not a JPEG"),
        ([file_of(FIRST, "BMP")], "Image 1 is not a JPEG"),
        ([png_claiming(9000, 9000)], "more than 64,000,000 pixels"),
        ([png_claiming(60_000, 60_000)], "more than 64,000,000 pixels"),
        ([png_claiming(5000, 2)], "over 200 times as long"),
        ([file_of(Image.new("1", (8000, 8000)))] * 3, "128,000,000 pixels in all"),
        ([FIRST] * 33, "33 images, and the limit is 32"),
        ([file_of(FIRST) + bytes(11 * 2**20)] * 2, "20 MiB in all"),
        ([image_part("data:image/png;base64,abcde")], "not valid base64"),
        ([image_part("file:///tmp/cat.png")], "should be a data URL"),
        ([image_part("http://127.0.0.1/cat.png")], "--image-urls"),
        (["An <image> tag", FIRST], "The text has <image> in it"),
    ],
)
def test_a_bad_image_is_refused_before_it_reaches_the_engine(model, parts, cause):
    with pytest.raises(RequestError, match=cause):
        model.begin(asking(*parts))


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_an_image_that_a_template_might_move_is_refused(model, role):
    body = asking("Hi")
    body["messages"].insert(0, asking("Rules", FIRST)["messages"][0] | {"role": role})
    with pytest.raises(RequestError, match="Put images in user messages"):
        model.begin(body)


def test_an_image_that_the_template_drops_is_refused(model, monkeypatch):
    monkeypatch.setattr(model.loaded.tokenizer.template, "render", lambda *_: "Hi")
    with pytest.raises(RequestError, match="leaves out an image"):
        model.begin(asking("Hi", FIRST))


def test_images_stay_with_their_tool_results_when_those_are_put_in_order(model):
    files = {"cat": file_of(FIRST), "dog": file_of(SECOND)}
    function = {"name": "photo", "arguments": "{}"}
    calls = [{"id": name, "type": "function", "function": function} for name in files]
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}]
    for name in ("dog", "cat"):
        (message,) = asking(name, files[name])["messages"]
        messages.append(message | {"role": "tool", "tool_call_id": name})
    (request,) = model.begin({"messages": messages}).requests
    decoded = model.loaded.tokenizer.decode_all
    found = {decoded(request.prompt[i.start - 3 : i.start]): i.file for i in request.images}
    assert found == files


def test_a_text_model_refuses_images(tiny_model):
    with pytest.raises(RequestError, match="takes only text"):
        ServedModel(tiny_model).begin(asking(FIRST))


def test_a_truncated_file_fails_its_own_request_alone(model):
    whole = file_of(noise_image(3, 320, 240), "JPEG")
    broken, fine = (model.begin(asking(file)).requests[0] for file in (whole[:-900], whole))
    assert list(map(len, outputs_of(model.engine, [broken, fine]))) == [0, 6]
    ((request_id, error),) = model.engine.take_failures().items()
    assert (request_id, error.code) == (broken.id, "invalid_image")


def test_base64_is_read_however_it_was_wrapped():
    head, _, text = data_url(file := file_of(FIRST)).partition(",")
    wrapped = "\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    spellings = (
        wrapped,
        text.rstrip("="),
        text.replace("+", "-").replace("/", "_"),
        text.replace("+", "%2B"),
    )
    assert ImageLoader().load([f"{head},{each}" for each in spellings]) == [file] * 4


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        away = f"http://127.0.0.2:{self.server.server_port}/cat.png"
        location = {"/moved": "/cat.png", "/loop": "/loop", "/away": away}.get(self.path)
        self.send_response(302 if location else 404 if self.path == "/gone" else 200)
        if location:
            self.send_header("location", location)
        self.end_headers()
        self.server.is_over.wait({"/slow": 30, "/late": 0.1}.get(self.path, 0))
        self.wfile.write(bytes(3000) if self.path == "/large" else b"a cat")

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) as server:
        server.paths, server.is_over = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_over.set()
        server.shutdown()


def test_an_allowed_address_is_fetched_through_its_redirects(host):
    assert ImageLoader(AddressGuard(["127.0.0.1"])).load([f"{host.url}/moved"]) == [b"a cat"]
    assert not ChatBody.read(asking(image_part(host.url))).may_be_cached
    assert ChatBody.read(asking(FIRST)).may_be_cached


def test_a_private_address_is_never_asked_even_by_a_name(host):
    guard = AddressGuard(resolver=lambda _: ["127.0.0.1"], option="--image-allow")
    for url in (host.url, host.url.replace("127.0.0.1", "images.test")):
        with pytest.raises(RequestError, match=r"private.*--image-allow"):
            ImageLoader(guard).load([f"{url}/cat.png"])
    assert host.paths == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/away", "private"),
        ("/gone", "status 404"),
        ("/loop", "status 302"),
        ("/large", "MiB in all"),
        ("/slow", "not fetched in"),
    ],
)
def test_a_fetch_that_goes_wrong_names_its_cause(host, monkeypatch, path, cause):
    monkeypatch.setattr(image_urls, "MAX_IMAGE_BYTES", 2000)
    if path == "/slow":
        monkeypatch.setattr(image_urls, "FETCH_SECONDS", 0.1)
    with pytest.raises(RequestError, match=cause):
        ImageLoader(AddressGuard(["127.0.0.1"])).load([host.url + path])


def test_a_jobs_images_share_one_time_limit(host, monkeypatch):
    monkeypatch.setattr(image_urls, "FETCH_SECONDS", 0.35)
    with pytest.raises(RequestError, match="not fetched in"):
        ImageLoader(AddressGuard(["127.0.0.1"])).load([f"{host.url}/late"] * 4)
