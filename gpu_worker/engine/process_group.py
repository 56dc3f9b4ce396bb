"""Joins the processes of a tensor-parallel engine: with NCCL on GPUs, and with gloo on a CPU.

The first rank is the leader, which schedules and samples. The others follow, and run each step that
it sends them. No rank watches the others, because the worker that started them replaces them all
if one dies or hangs.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from gpu_worker.engine.hardware.devices import rank_devices
from gpu_worker.engine.models.sharding import Shard
from gpu_worker.engine.options import EngineOptions

LOOPBACK = "127.0.0.1"
# A rank may wait for as long as the slowest takes to load, so torch must not give up on it.
TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Invitation:
    """The leader's first message to a follower."""

    folder: Path
    options: EngineOptions
    rank: int
    port: int


def lead(folder: Path, options: EngineOptions, followers: Sequence[Connection]) -> Shard:
    """Invite the followers to load the model, and wait until all have joined."""
    if len(followers) != options.tensor_parallel - 1:
        raise ValueError("Each rank but the first needs a process to follow it")
    if not followers:
        return Shard()
    # Given only a port, torch's store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK,
        port,
        world_size=options.tensor_parallel,
        is_master=True,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    for rank, follower in enumerate(followers, start=1):
        follower.send(Invitation(folder, options, rank, port))
    return _join(store, options, 0)


def accept(invitation: Invitation) -> Shard:
    options = invitation.options
    store = TCPStore(LOOPBACK, invitation.port, options.tensor_parallel, timeout=TIMEOUT)
    return _join(store, options, invitation.rank)


def _join(store: TCPStore, options: EngineOptions, rank: int) -> Shard:
    # All ranks are on one machine, so nothing needs to listen on its network.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    device = rank_devices(options)[rank]
    if is_gpu := device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=options.tensor_parallel,
        timeout=TIMEOUT,
        device_id=device if is_gpu else None,
    )
    return Shard(rank, options.tensor_parallel)
