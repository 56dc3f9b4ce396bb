"""One matmul kernel for quantised weights, and for the stacked weights of experts.

Quantised weights stay packed in memory. The kernel widens each tile to the activations' dtype as it
loads it, unless the checkpoint was made for 8-bit activations and the card can multiply those. Each
row of activations then gets a scale of its own, and the tensor cores multiply 8-bit values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.engine.backends.gpu.fused import add_parts, round_rows
from gpu_worker.engine.backends.gpu.matmul_tiles import MatmulShape, Method, TileShape, choose_tile
from gpu_worker.engine.backends.quantization import (
    FOUR_BIT_TYPES,
    FP8,
    PackedWeight,
    ValueType,
    Weight,
    to_dense,
)
from gpu_worker.engine.hardware.devices import Card

# These are the first compute capabilities whose tensor cores the kernel uses for each type.
TENSOR_CORES: dict[str, tuple[int, int]] = {"int8": (8, 0), "fp8": (8, 9)}
MIN_BYTE_DEPTH = 32  # An 8-bit matmul instruction sums at least this many products.
BAND_TILES = 8  # This many tiles of rows pass over the weights together, to share the L2 cache.


class ExpertRows(NamedTuple):
    """Which rows go to which expert. A slot is one of the choices of one token."""

    slots: Tensor  # The slots are sorted by their expert.
    starts: Tensor  # This holds each expert's first index in `slots`, followed by their number.


@dataclass(frozen=True)
class MatrixStack:
    """Matrices of one shape and type: a layer's experts, or a single quantised matrix."""

    card: Card
    value_type: ValueType | Literal["dense"]
    values: Tensor  # The shape is [matrix, output, input]. For int4, see `_to_words`.
    depth: int
    scales: Tensor | None = None  # The shape is [matrix, group, output], as is that of the zeros.
    zeros: Tensor | None = None
    group_size: int = 0  # This is 0 if there is one group.
    order: Tensor | None = None  # The shape is [matrix, input].
    rounds_activations: bool = False

    @classmethod
    def of(
        cls,
        weights: Sequence[Weight],
        device: torch.device,
        dtype: torch.dtype,
        card: Card,
    ) -> Self:
        if not (packed := [each.pack() for each in weights if not isinstance(each, Tensor)]):
            values = torch.empty(len(weights), *weights[0].shape, dtype=dtype, device=device)
            for target, weight in zip(values, weights, strict=True):
                target.copy_(to_dense(weight))
            return cls(card, "dense", values, values.shape[2])
        first, order = packed[0], None
        if any(each.order is not None for each in packed):
            plain = torch.arange(first.depth, dtype=torch.int32, device=device)
            order = torch.stack([plain if p.order is None else p.order.to(device) for p in packed])
        zeros = [each.zeros.T for each in packed if each.zeros is not None]
        values = torch.stack([each.values for each in packed]).to(device)
        return cls(
            card,
            first.value_type,
            _to_words(values) if first.value_type in FOUR_BIT_TYPES else values,
            first.depth,
            torch.stack([each.scales.T for each in packed]).to(device).contiguous(),
            torch.stack(zeros).to(device).contiguous() if zeros else None,
            first.group_size if first.scales.shape[1] > 1 else 0,
            order,
            # float32 is for checking answers, so its activations are never rounded.
            dtype != torch.float32 and _can_round_activations(first, card.capability),
        )

    def __call__(self, x: Tensor, experts: ExpertRows | None = None) -> Tensor:
        """Return `x @ weight.T`, or with `experts` a row for each slot, from that slot's expert.

        `x` may have a row for each slot, or a row for each token, which its slots share.
        """
        count, width, stored_depth = self.values.shape
        rows = len(experts.slots) if experts else len(x)
        dtype, order, values, x_scales = x.dtype, self.order, self.values, None
        if not rows:
            return x.new_empty(rows, width)
        if order is not None and not experts:
            # Gathering once keeps the kernel's loads contiguous.
            x, order = x.index_select(1, order[0]), None
        if self.rounds_activations:
            values = values.view(FP8) if self.value_type == "fp8" else values
            x, x_scales = round_rows(x, values.dtype)
        tile = self._tile_shape(triton.cdiv(rows, count), x)
        is_split = tile.splits > 1
        out = x.new_empty(rows * tile.splits, width, dtype=torch.float32 if is_split else dtype)
        # Each expert that has rows may end in a tile that is partly empty.
        row_tiles = triton.cdiv(rows, tile.rows) + min(count, rows) - 1
        _multiply[(row_tiles * triton.cdiv(width, tile.columns), tile.splits)](
            x,
            x_scales,
            values,
            self.scales,
            self.zeros,
            order,
            out,
            *(experts or (None, None)),
            rows,
            row_tiles,
            x.shape[1],
            width,
            self.depth,
            stored_depth,
            self.value_type,
            self.group_size,
            count,
            triton.next_power_of_2(count),
            rows // len(x),
            BAND_TILES,
            tile.rows,
            tile.columns,
            tile.depth,
            self.card.is_hopper,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return add_parts(out, None, tile.splits, dtype) if is_split else out

    def rows(self, indices: Tensor) -> Tensor:
        """Look up rows of an embedding that `--quantize int8` has rounded. They are float32."""
        if self.scales is None or self.value_type != "int8" or self.group_size:
            raise NotImplementedError("Only an int8 matrix with a scale for each row has lookups")
        return self.values[0, indices] * self.scales[0, 0, indices].unsqueeze(1)

    def _tile_shape(self, rows: int, x: Tensor) -> TileShape:
        """Choose tiles for about this many rows per matrix."""
        method: Method = "bytes" if self.rounds_activations else "widened"
        method = "dense" if self.value_type == "dense" else method
        bits = 8 * x.itemsize, 4 if self.value_type in FOUR_BIT_TYPES else 8 * self.values.itemsize
        count, width, _ = self.values.shape
        if self.order is not None and count > 1:
            rows = min(rows, 32)  # Gathering each expert's inputs takes many registers.
        tile = choose_tile(MatmulShape(rows, width, self.depth, count, method, *bits), self.card)
        if self.value_type == "fp4":
            tile = tile._replace(depth=min(tile.depth, 128))  # Decoding it takes many registers.
        if self.rounds_activations and self.group_size:
            # Each product of tiles must lie within one group, because it is scaled as a whole.
            tile = tile._replace(
                rows=min(tile.rows, 64),
                columns=min(tile.columns, 16 * tile.warps),
                depth=min(tile.depth, self.group_size),
            )
        return tile


def _to_words(pairs: Tensor) -> Tensor:
    """Rearrange pairs of 4-bit values, so that each thread loads just those that it multiplies.

    Each 32 values become four int32 words. Value 8k + 2t + h goes to bit 16h + 4k of word t, since
    the tensor cores take values 8k + 2t and 8k + 2t + 1 from one register of thread t.
    """
    blocks = F.pad(pairs, (0, -pairs.shape[-1] % 16)).unflatten(-1, (-1, 4, 4)).transpose(-1, -2)
    even, odd = blocks[..., 0::2], blocks[..., 1::2]
    word_bytes = torch.cat([even & 15 | odd << 4, even >> 4 & 15 | odd & -16], -1)
    return word_bytes.flatten(2).view(torch.int32)


def _can_round_activations(weight: PackedWeight, capability: tuple[int, int]) -> bool:
    return (
        weight.rounds_activations
        and weight.zeros is None
        and weight.order is None
        and weight.group_size >= MIN_BYTE_DEPTH
        and capability >= TENSOR_CORES[weight.value_type]
    )


@triton.jit(do_not_specialize=["num_rows", "row_tiles"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,  # These are given if `x` has been rounded to 8 bits.
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    num_rows: tl.tensor,
    row_tiles: tl.tensor,
    X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STORED: tl.constexpr,
    VALUE_TYPE: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    IS_HOPPER: tl.constexpr,
) -> None:
    per_band: tl.constexpr = BAND * ((WIDTH + COLUMNS - 1) // COLUMNS)
    first_tile, in_band = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    band = tl.minimum(row_tiles - first_tile, BAND)
    row_tile, column_tile = first_tile + in_band % band, in_band // band
    if slots is None:
        matrix, first, end = 0, row_tile * ROWS, num_rows
    else:
        matrix, first, end = _find_expert(starts, row_tile, EXPERTS, EXPERTS_BLOCK, ROWS)
        if first >= end:
            return
    # Rows and columns past the end repeat the last, so that only the store needs a mask for them.
    rows = tl.minimum(first + tl.arange(0, ROWS), end - 1)
    if slots is not None:
        rows = tl.load(slots + rows)
    rows = rows.to(tl.int64)
    all_columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    columns = all_columns % WIDTH
    inputs = x + (rows // SLOTS_PER_ROW * X_WIDTH)[:, None]
    weights = values + ((columns.to(tl.int64) + matrix * WIDTH) * STORED)[:, None]
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP if GROUP else 1
    first_scales = matrix * GROUPS * WIDTH + columns
    IS_SCALED_LAST: tl.constexpr = scales is not None and GROUP == 0 and zeros is None
    IS_INTEGER: tl.constexpr = x_scales is not None and VALUE_TYPE == "int8"
    IS_WIDENED: tl.constexpr = scales is not None and x_scales is None
    # Hopper's tensor cores take only their first operand from registers, where weights are widened.
    IS_TRANSPOSED: tl.constexpr = IS_WIDENED and IS_HOPPER

    sums = tl.zeros(
        (COLUMNS, ROWS) if IS_TRANSPOSED else (ROWS, COLUMNS),
        tl.int32 if IS_INTEGER and IS_SCALED_LAST else tl.float32,
    )
    part, parts, steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(DEPTH, STEP)
    for step in range(steps * part // parts, steps * (part + 1) // parts):
        start = step * STEP
        features = start + tl.arange(0, STEP)
        if order is not None:
            features = tl.load(order + matrix * DEPTH + features, features < DEPTH, other=0)
        left = _load_step(inputs + features[None, :], start, DEPTH, STEP)
        right = _load_values(weights, start, left.dtype, VALUE_TYPE, STORED, STEP)
        if IS_WIDENED:
            if VALUE_TYPE == "fp8":
                right = _widen_fp8(right)
            if VALUE_TYPE == "fp4":
                right = _fp4_levels(right)
            if not IS_SCALED_LAST:
                if VALUE_TYPE == "int8":
                    right = right.to(tl.float32)
                right = _scale(right, scales, zeros, first_scales, start, WIDTH, GROUP, GROUPS)
            right = right.to(left.dtype)
        if IS_TRANSPOSED:
            sums = tl.dot(right, tl.trans(left), sums, "ieee")
            # This costs nothing, but makes each step wait for its product. Otherwise the next may
            # widen into registers that the tensor cores still read (Triton's issue 9433).
            sums = tl.where(part >= 0, sums, 0)
        elif x_scales is None or IS_SCALED_LAST:
            sums = tl.dot(left, tl.trans(right), sums, "ieee", out_dtype=sums.dtype)
        else:
            products = tl.dot(left, tl.trans(right)).to(tl.float32)
            sums += products * tl.load(scales + first_scales + start // GROUP * WIDTH)[None, :]

    results = (tl.trans(sums) if IS_TRANSPOSED else sums).to(tl.float32)
    if IS_SCALED_LAST:
        results *= tl.load(scales + first_scales)[None, :]
    if x_scales is not None:
        results *= tl.load(x_scales + rows // SLOTS_PER_ROW)[:, None]
    inside = (first + tl.arange(0, ROWS) < end)[:, None] & (all_columns < WIDTH)[None, :]
    tl.store(out + (rows * parts + part)[:, None] * WIDTH + all_columns[None, :], results, inside)


@triton.jit
def _find_expert(
    starts: tl.tensor,
    row_tile: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, the tile's first sorted slot, and the end of the expert's slots."""
    experts = tl.arange(0, EXPERTS_BLOCK)
    begins = tl.load(starts + experts, experts < EXPERTS, other=0)
    ends = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
    tiles = tl.cdiv(ends - begins, ROWS)
    index = row_tile - (tl.cumsum(tiles) - tiles)
    is_own = (index >= 0) & (index < tiles)
    return (
        tl.sum(tl.where(is_own, experts, 0)),
        tl.sum(tl.where(is_own, begins + index * ROWS, 0)),
        tl.sum(tl.where(is_own, ends, 0)),
    )


@triton.jit
def _load_step(
    pointers: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    if DEPTH % STEP == 0:
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, (start + tl.arange(0, STEP) < DEPTH)[None, :], other=0.0)
    return loaded


@triton.jit
def _load_values(
    weights: tl.tensor,
    start: tl.tensor,
    DTYPE: tl.constexpr,
    VALUE_TYPE: tl.constexpr,
    STORED: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    if VALUE_TYPE == "int4" or VALUE_TYPE == "fp4":
        pointers = weights + (start // 8 + tl.arange(0, STEP // 8))[None, :]
        loaded = _widen_int4(_load_step(pointers, start // 8, STORED, STEP // 8), DTYPE)
    else:
        loaded = _load_step(weights + (start + tl.arange(0, STEP))[None, :], start, STORED, STEP)
    return loaded


@triton.jit
def _widen_int4(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Undo `_to_words`, two values at a time and with no conversion instruction.

    Flipping the bits of the float 136 (or 1032, in float16) by a signed 4-bit value adds the value.
    """
    COLUMNS: tl.constexpr = words.shape[0]
    STEP: tl.constexpr = 8 * words.shape[1]
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)) & 0x000F000F
    pairs ^= 0x43084308 if IS_BFLOAT else 0x64086408
    bits = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    if IS_BFLOAT:
        values = bits.to(tl.bfloat16, bitcast=True) - 136
    else:
        values = (bits.to(tl.float16, bitcast=True) - 1032).to(DTYPE)
    values = tl.permute(tl.reshape(values, (COLUMNS, STEP // 32, 4, 4, 2)), (0, 1, 3, 2, 4))
    return tl.reshape(values, (COLUMNS, STEP))


@triton.jit
def _fp4_levels(indices: tl.tensor) -> tl.tensor:
    """Return the levels that these indices name. Their sizes are 0, 1, 2, 3, 4, 6, 8 and 12."""
    n = tl.where(indices < 0, -1 - indices, indices)
    sizes = tl.where(n > 6, 12, tl.where(n > 4, 2 * n - 4, n))
    return tl.where(indices < 0, -sizes, sizes).to(indices.dtype)


@triton.jit
def _widen_fp8(values: tl.tensor) -> tl.tensor:
    # Cards before sm_89 have no FP8 type. As a float16, the bits are 1/256 of the value.
    bits = ((values.to(tl.int32) << 7) & 0xBFFF).to(tl.int16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _scale(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_scales: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Apply the zero points and scales to a [column, depth] tile, which may span several groups."""
    STEP: tl.constexpr = values.shape[1]
    SPANNED: tl.constexpr = STEP // GROUP if GROUP > 0 and GROUP < STEP else 1
    groups = tl.arange(0, SPANNED)
    if GROUP:
        groups = tl.minimum(groups + start // GROUP, GROUPS - 1)
    offsets = first_scales[:, None] + groups[None, :] * WIDTH
    if zeros is not None:
        values -= _spread(tl.load(zeros + offsets).to(values.dtype), STEP)
    return values * _spread(tl.load(scales + offsets).to(values.dtype), STEP)


@triton.jit
def _spread(by_group: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    COLUMNS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    repeated = tl.broadcast_to(by_group[:, :, None], (COLUMNS, GROUPS, STEP // GROUPS))
    return tl.reshape(repeated, (COLUMNS, STEP))
