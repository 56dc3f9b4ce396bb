"""Chooses how a matmul is divided among programs. The shapes were timed on an H100."""

from typing import Literal, NamedTuple

from triton import cdiv, next_power_of_2

from gpu_worker.engine.hardware.devices import Card

CACHE_LINE_BITS = 1024  # A step reads at least this much of each row.
MAX_SPLITS = 8
MIN_SPLIT_DEPTH = 256
ENOUGH_PROGRAMS = 0.8  # A tile must give work to this share of the multiprocessors.

# "widened" weights are converted to the activations' dtype, and "bytes" are multiplied as they are.
Method = Literal["dense", "widened", "bytes"]


class TileShape(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1  # This many programs share a tile, and each takes a part of the whole depth.


class MatmulShape(NamedTuple):
    rows: int  # This is the mean for each matrix.
    columns: int
    depth: int
    matrices: int
    method: Method
    row_bits: int  # These are the bits of an activation, and then of a weight.
    weight_bits: int


def choose_tile(shape: MatmulShape, card: Card) -> TileShape:
    if shape.method == "widened":
        tile = _for_widened(shape)
    else:
        tile = _for_experts(shape) if shape.matrices > 1 else _for_bytes(shape, card)
    spare_bits = 0
    if not card.is_hopper or shape.row_bits == 32:
        # Only Hopper's 16-bit and 8-bit matmuls leave enough registers for the largest tiles.
        # Elsewhere, widened weights may also pass through shared memory.
        tile = tile._replace(rows=min(tile.rows, 128), columns=min(tile.columns, 128))
        spare_bits = tile.columns * shape.row_bits * (shape.method == "widened")
    stage_bits = tile.rows * shape.row_bits + tile.columns * shape.weight_bits
    unbuffered = 1 if card.capability < (9, 0) else 0  # Older cards keep a stage in registers.
    limit = 8 * card.shared_bytes
    while ((tile.stages - unbuffered) * stage_bits + spare_bits) * tile.depth > limit:
        if tile.depth * shape.row_bits > CACHE_LINE_BITS:
            tile = tile._replace(depth=tile.depth // 2)
        else:
            tile = tile._replace(stages=tile.stages - 1)
    if shape.method != "widened" or shape.matrices > 1:
        return tile
    # Widening needs many threads, and a multiprocessor has room for two programs of few rows.
    room = card.multiprocessors * (2 if tile.rows <= 64 else 1)
    splits = min(room // _programs(tile, shape), shape.depth // MIN_SPLIT_DEPTH, MAX_SPLITS)
    return tile._replace(splits=1 << (max(splits, 1).bit_length() - 1))


def _for_widened(shape: MatmulShape) -> TileShape:
    rows, is_int4 = max(next_power_of_2(shape.rows), 16), shape.weight_bits == 4
    if rows <= 32:
        return TileShape(rows, 128, 256, 8, 3) if is_int4 else TileShape(rows, 128, 128, 8, 4)
    if rows <= 128:
        return TileShape(rows, 128, 128, 8, 3)
    return TileShape(128, 256, 64, 8, 4) if is_int4 else TileShape(256, 128, 64, 8, 4)


def _for_experts(shape: MatmulShape) -> TileShape:
    depth = CACHE_LINE_BITS // shape.row_bits
    if shape.rows <= 32:
        return TileShape(16 if shape.rows <= 8 else 32, 128, 2 * depth, 4, 3)
    return TileShape(64, 128, depth, 4, 3) if shape.rows <= 64 else TileShape(128, 256, depth, 8, 4)


def _for_bytes(shape: MatmulShape, card: Card) -> TileShape:
    """Take the largest tile that fills the GPU. With few rows, a deep pipeline matters most."""
    if shape.rows <= 32:
        return TileShape(16, 64, 256, 4, 5) if shape.rows <= 16 else TileShape(32, 32, 256, 4, 6)
    for tile in (
        TileShape(128, 256, 128, 8, 4),
        TileShape(128, 128, 128, 8, 5),
        TileShape(128, 64, 128, 4, 5),
    ):
        if shape.rows > 64 and _programs(tile, shape) >= ENOUGH_PROGRAMS * card.multiprocessors:
            return tile
    return TileShape(64, 64, 256, 4, 5)


def _programs(tile: TileShape, shape: MatmulShape) -> int:
    return int(cdiv(shape.rows, tile.rows) * cdiv(shape.columns, tile.columns))
