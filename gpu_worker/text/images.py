"""The images of a conversation: their files, and the tokens that stand for them in its prompt."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from gpu_worker.engine.errors import RequestError, images_not_supported
from gpu_worker.engine.request import ImageTokens, PromptImage
from gpu_worker.text.chat_template import with_results_in_order
from gpu_worker.text.image_urls import ImageLoader
from jobs.model.bodies.messages import Message
from jobs.model.limits import MAX_IMAGES, MAX_PIXELS_PER_REQUEST


@dataclass(frozen=True)
class ImageSupport:
    """What a worker needs to give a model images."""

    tokens: ImageTokens
    # This asks the model's processor for the text that stands for an image of some size.
    text_for: Callable[[tuple[int, int]], str]
    loader: ImageLoader


class ConversationImages:
    def __init__(
        self,
        messages: Sequence[Message],
        support: ImageSupport | None,
        encode: Callable[[str], list[int]],
    ) -> None:
        self._support, self._encode = support, encode
        self._files, self._texts = list[bytes](), list[str]()
        if not any(message.image_urls for message in messages):
            return
        # Only their order says which image each marker stands for, so it must be the prompt's.
        showing = [each for each in with_results_in_order(messages) if each.image_urls]
        urls = [url for each in showing for url in each.image_urls]
        if not support:
            raise images_not_supported()
        if any(each.role not in ("user", "tool") for each in showing):
            # A template may move any other message's text past a user's.
            raise RequestError("invalid_prompt", "Put images in user messages or tool results.")
        if len(urls) > MAX_IMAGES:
            message = f"The request has {len(urls)} images, and the limit is {MAX_IMAGES}."
            raise RequestError("invalid_image", message)
        # Pillow is imported only by a worker that is given an image.
        from gpu_worker.engine.image_files import read_size

        self._files = support.loader.load(urls)
        sizes = [read_size(file, f"Image {n}") for n, file in enumerate(self._files, 1)]
        if sum(width * height for width, height in sizes) > MAX_PIXELS_PER_REQUEST:
            message = f"The images of a request may have {MAX_PIXELS_PER_REQUEST:,} pixels in all."
            raise RequestError("invalid_image", message)
        self._texts = list(map(support.text_for, sizes))

    def expand(self, prompt: str) -> str:
        """Replace the marker that the template has written for each image with the image's text."""
        if not (self._files and self._support):
            return prompt
        first, *others = prompt.split(marker := self._support.tokens.marker)
        if len(others) < len(self._texts):
            message = "The model's chat template leaves out an image. Put images in user messages."
            raise RequestError("invalid_prompt", message)
        if len(others) > len(self._texts):
            raise _ambiguous(marker)
        return "".join([first, *chain(*zip(self._texts, others, strict=True))])

    def place(self, tokens: list[int]) -> tuple[PromptImage, ...]:
        """Find each image in the tokens of an expanded prompt."""
        if not (self._files and self._support):
            return ()
        placeholder, images = self._support.tokens.placeholder, []
        positions = [position for position, token in enumerate(tokens) if token == placeholder]
        counts = [self._encode(text).count(placeholder) for text in self._texts]
        if sum(counts) != len(positions):
            raise _ambiguous("the model's token for images")
        for file, count in zip(self._files, counts, strict=True):
            own, positions = positions[:count], positions[count:]
            digest = hashlib.blake2b(file, digest_size=16).digest()
            images.append(PromptImage(file, digest, own[0], own[-1] + 1 - own[0]))
        return tuple(images)


def _ambiguous(marker: str) -> RequestError:
    message = f"The text has {marker} in it, which this model would take for another image."
    return RequestError("invalid_prompt", message)
