"""Resolves the `--device` option to the devices of this machine."""

import logging
import re
from typing import NamedTuple, Self

import torch

from gpu_worker.engine.errors import SetupError
from gpu_worker.engine.hardware import machine
from gpu_worker.engine.options import EngineOptions

log = logging.getLogger(__name__)


class Card(NamedTuple):
    """What the GPU kernels need to know about a GPU. The defaults are for Triton's interpreter."""

    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 1
    name: str = "interpreted"

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name}, sm_{card.major}{card.minor}"
        return cls((card.major, card.minor), card.multi_processor_count, name)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def shared_bytes(self) -> int:
        """Return the shared memory that a program can count on."""
        return (227 if self.capability[0] in (9, 10) else 99) * 1024


def devices_for(options: EngineOptions) -> list[torch.device]:
    """Return the first device of each engine that `--device` and `--tensor-parallel` allow.

    This neither initialises CUDA nor uses GPU memory.
    """
    name, ranks = options.device, options.tensor_parallel
    if not (parts := re.fullmatch(r"auto|cpu(?::[0-9]+)?|cuda(?::([0-9]+))?", name)):
        raise SetupError(f"--device should be auto, cpu, cpu:N, cuda or cuda:N, not {name!r}")
    if name.startswith("cpu") or (name == "auto" and options.backend == "cpu"):
        return [torch.device("cpu")]
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        if name != "auto":
            raise SetupError(f"--device {name}: {why_no_gpu()}, or use --device cpu")
        if machine.has_nvidia_driver():
            log.warning("Running on the CPU, beside an NVIDIA driver: %s", why_no_gpu())
        return [torch.device("cpu")]
    if (index := int(parts[1] or 0)) >= len(gpus):
        raise SetupError(f"There is no --device {name}; try {', '.join(map(str, gpus))}")
    if (count := len(gpus) - index) < ranks:
        raise SetupError(
            f"--tensor-parallel {ranks} needs {ranks} GPUs, and torch sees {count} from "
            f"{gpus[index]} on; use {count} or less, and a number that divides the model's heads"
        )
    return [gpus[index]] if parts[1] else gpus[: count - count % ranks : ranks]


def rank_devices(options: EngineOptions) -> list[torch.device]:
    """Return the device of each of the first engine's ranks."""
    first, ranks = devices_for(options)[0], range(options.tensor_parallel)
    return [first if first.type == "cpu" else torch.device("cuda", first.index + n) for n in ranks]


def why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA; install its CUDA build"
    return "torch sees no GPU; check nvidia-smi, CUDA_VISIBLE_DEVICES and a container's --gpus"
