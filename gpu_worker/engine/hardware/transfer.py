"""Copies between the host and a GPU that do not block the host on work queued earlier.

The copies go through pinned memory, which torch pools and reuses only after a copy has finished.
When the device is the CPU, nothing is copied.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def indices(values: Iterable[int], like: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.int64), like.device)


def column(values: Iterable[float], like: Tensor) -> Tensor:
    return upload(np.fromiter(values, np.float32), like.device).unsqueeze(-1)


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        """Wait for this copy, but not for work queued after it, and return the values."""
        if self._copied:
            self._copied.synchronize()
        return self._copy.tolist()
