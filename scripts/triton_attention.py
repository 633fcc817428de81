"""The default model with a fused HSTU attention in Triton, for GPUs of compute capability 9.0 on.

A layer's linear gives each token one row of U, Q, K and V, which the kernels read in place.
"""

# Triton's decorator and PyTorch's events have no types.
# mypy: allow-untyped-decorators, allow-untyped-calls

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch_model import DEFAULT_CONFIG, Batch, Model, capture
from triton.tools.tensor_descriptor import TensorDescriptor

LAYERS: int = DEFAULT_CONFIG["num_layers"]
HIDDEN = tl.constexpr(DEFAULT_CONFIG["hidden_size"])
HEADS = tl.constexpr(DEFAULT_CONFIG["num_heads"])
HEAD_DIM = tl.constexpr(DEFAULT_CONFIG["head_dim"])
WIDTH = tl.constexpr(HEADS.value * HEAD_DIM.value)
SCORE_SCALE = tl.constexpr(HEAD_DIM.value**-0.5)
SUM_SCALE = tl.constexpr(1 / DEFAULT_CONFIG["scaling_seqlen"])
EPSILON = tl.constexpr(DEFAULT_CONFIG["layernorm_epsilon"])


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int
    depth: int = HEAD_DIM.value  # One product of Q and K covers so many columns.


# The tiles to try, by the bytes of an element. Each fits an H100's shared memory and registers.
TILES = {
    2: (Tile(128, 64, 8, 2), Tile(128, 32, 8, 4), Tile(64, 64, 4, 3), Tile(64, 32, 4, 2)),
    4: (Tile(32, 32, 8, 2, depth=32), Tile(16, 32, 4, 2, depth=32)),
}


@dataclass(frozen=True)
class Tuning:
    """The fastest way found for one shape, and what one layer then takes."""

    tile: Tile
    span: int  # A program sums over at most this many keys.
    attention_us: float
    with_gate_us: float


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def silu(x: tl.tensor, scale: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Gives SiLU(scale x). The GPU's tanh is one instruction, but is good to only 11 bits."""
    if dtype == tl.float32:
        result = x * scale * tl.sigmoid(x * scale)
    else:
        half = x * (scale / 2)
        result = half * tanh(half) + half
    return result


@triton.jit
def layer_norm(x: tl.tensor, weight: tl.tensor, bias: tl.tensor) -> tl.tensor:
    centred = x - tl.sum(x) / x.numel
    variance = tl.sum(centred * centred) / x.numel
    return centred * tl.rsqrt(variance + EPSILON) * tl.load(weight) + tl.load(bias)


@triton.jit
def norm_kernel(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor) -> None:
    columns = tl.arange(0, HIDDEN)
    at = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    tl.store(out + at, layer_norm(tl.load(x + at).to(tl.float32), weight + columns, bias + columns))


@triton.jit
def activate_kernel(y: tl.tensor, row_stride: int) -> None:
    at = y + tl.program_id(0).to(tl.int64) * row_stride + tl.program_id(1) * WIDTH
    at += tl.arange(0, WIDTH)
    tl.store(at, silu(tl.load(at).to(tl.float32), 1.0, y.dtype.element_ty))


# Sizes are not specialised on, so that each tile is compiled once for all shapes.
@triton.jit(do_not_specialize=["users", "first", "history", "span"])
def attention_kernel(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    parts: tl.tensor_descriptor,
    users: int,
    first: int,
    history: int,
    span: int,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sums over one span of the history's keys, for a block of queries of one head.

    Query row r has position `first` + r and sees the keys up to there, so a candidate sees them
    all. A descriptor reads zeros and writes nothing past its end, so ragged edges need no mask.
    """
    column = tl.program_id(0) % HEADS * HEAD_DIM
    user = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) // HEADS
    # The last rows see the most keys, so they start first.
    task, splits = tl.num_programs(1) - 1 - tl.program_id(1), tl.cdiv(history, span)
    row, split = task // splits * QUERIES, task % splits
    begin = split * span
    end = tl.minimum(tl.minimum(first + row + QUERIES, history), begin + span)
    if begin >= end:
        return

    q = queries.load([user, row, column]).reshape(QUERIES, DEPTH)
    sums = tl.zeros((QUERIES, HEAD_DIM), tl.float32)
    for key in range(begin, end, KEYS):
        k = keys.load([user, key, column]).reshape(KEYS, DEPTH)
        scores = tl.dot(q, k.T, input_precision="tf32x3")
        # In fp32 a whole head of Q would not fit the registers, so the rest is read again.
        for at in range(DEPTH, HEAD_DIM, DEPTH):
            more_q = queries.load([user, row, column + at]).reshape(QUERIES, DEPTH)
            more_k = keys.load([user, key, column + at]).reshape(KEYS, DEPTH)
            scores = tl.dot(more_q, more_k.T, scores, input_precision="tf32x3")
        weights = silu(scores, SCORE_SCALE, q.dtype)
        if key + KEYS > first + row:
            last_seen = first + row - key + tl.arange(0, QUERIES)
            weights = tl.where(tl.arange(0, KEYS)[None, :] <= last_seen[:, None], weights, 0.0)
        v = values.load([user, key, column]).reshape(KEYS, HEAD_DIM)
        sums = tl.dot(weights.to(q.dtype), v, sums, input_precision="tf32x3")
    part = (sums * SUM_SCALE).to(q.dtype).reshape(1, QUERIES, HEAD_DIM)
    parts.store([split * users + user, row, column], part)


@triton.jit(do_not_specialize=["first", "history", "span"])
def gate_kernel(
    uqkv: tl.tensor,
    parts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    first: int,
    history: int,
    span: int,
) -> None:
    """Adds up a row's partial sums and a candidate's own term, norms that, and gates it by U."""
    position = first + tl.program_id(0)
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    all_rows = tl.num_programs(1).to(tl.int64) * tl.num_programs(0)
    columns = tl.arange(0, HEADS)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    at = uqkv + row * 4 * WIDTH + columns
    u = silu(tl.load(at).to(tl.float32), 1.0, out.dtype.element_ty)

    sums = tl.zeros((HEADS, HEAD_DIM), tl.float32)
    if position >= history:
        products = tl.load(at + WIDTH).to(tl.float32) * tl.load(at + 2 * WIDTH)
        own = silu(tl.sum(products, 1, keep_dims=True), SCORE_SCALE, out.dtype.element_ty)
        sums = own * SUM_SCALE * tl.load(at + 3 * WIDTH)
    for split in tl.range(tl.cdiv(tl.minimum(position + 1, history), span), loop_unroll_factor=4):
        sums += tl.load(parts + (split * all_rows + row) * WIDTH + columns)
    tl.store(out + row * WIDTH + columns, u * layer_norm(sums, weight + columns, bias + columns))


def attend(uqkv: Tensor, kv: Tensor, first: int, tile: Tile, span: int) -> Tensor:
    """Gives the partial sums over the history `kv`, as [spans * users, rows, WIDTH]."""
    (users, rows, _), history = uqkv.shape, kv.shape[1]
    splits = math.ceil(history / span)
    parts = uqkv.new_empty(splits * users, rows, WIDTH.value)
    if history == 0:
        return parts
    # The programs of a few users run together, which keeps their K and V in L2.
    group = math.gcd(users, 4)
    grid = (HEADS.value * group, math.ceil(rows / tile.queries) * splits, users // group)
    attention_kernel[grid](
        TensorDescriptor.from_tensor(uqkv[..., WIDTH.value :], [1, tile.queries, tile.depth]),
        TensorDescriptor.from_tensor(kv, [1, tile.keys, tile.depth]),
        TensorDescriptor.from_tensor(kv[..., WIDTH.value :], [1, tile.keys, HEAD_DIM.value]),
        TensorDescriptor.from_tensor(parts, [1, tile.queries, HEAD_DIM.value]),
        *(users, first, history, span, tile.queries, tile.keys, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return parts


def gate(
    uqkv: Tensor, parts: Tensor, norm: list[Tensor], first: int, history: int, span: int
) -> Tensor:
    users, rows, _ = uqkv.shape
    out = uqkv.new_empty(users * rows, WIDTH.value)
    gate_kernel[rows, users](uqkv, parts, *norm, out, first, history, span)
    return out


def layer_microseconds(layer: Callable[[int], object]) -> float:
    graph, _ = capture(lambda: [layer(index) for index in range(LAYERS)])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    # The replays queue up behind the first, so the host's launches are not timed.
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    replay_ms: float = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return replay_ms * 1e3 / LAYERS


@functools.cache
def tune(users: int, rows: int, first: int, history: int, dtype: torch.dtype) -> Tuning:
    """Times each tile and span over all layers' K and V, which do not fit L2 together."""
    shape = (LAYERS, users, first + rows, 4 * WIDTH.value)
    tokens = functional.silu(torch.randn(shape, dtype=dtype, device="cuda"), inplace=True)
    uqkv, kv = tokens[:, :, first:].contiguous(), tokens[:, :, :history, 2 * WIDTH.value :]
    kv = kv.contiguous() if first else kv
    norm = [uqkv.new_ones(WIDTH.value)] * 2

    def microseconds(tile: Tile, span: int, with_gate: bool) -> float:
        def layer(index: int) -> None:
            parts = attend(uqkv[index], kv[index], first, tile, span)
            if with_gate:
                gate(uqkv[index], parts, norm, first, history, span)

        return layer_microseconds(layer)

    # Splitting the keys pays only while the GPU is short of programs.
    enough = 4 * torch.cuda.get_device_properties().multi_processor_count
    choices = {
        (tile, max(math.ceil(history / splits / tile.keys), 1) * tile.keys)
        for tile in TILES[dtype.itemsize]
        for splits in (1, 2, 4, 8, 16)
        if splits == 1 or splits * users * HEADS.value * rows / tile.queries <= enough
    }
    # The gate counts in the choice, because it adds up the partial sums.
    times = {choice: microseconds(*choice, with_gate=True) for choice in choices}
    best = min(times, key=times.__getitem__)
    return Tuning(*best, microseconds(*best, with_gate=False), times[best])


class FusedModel:
    """Runs a `Model` of the default shape. A layer's cache is [users, history, K and V]."""

    def __init__(self, model: Model) -> None:
        self.model = model

        # With K beside V, one product makes both.
        def reordered(uvqk: Tensor) -> Tensor:
            u, v, q, k = uvqk.chunk(4)
            return torch.cat([u, q, k, v])

        self.weights = {
            name: reordered(t) if ".uvqk." in name else t for name, t in model.weights.items()
        }

    def affine(self, name: str) -> list[Tensor]:
        return [self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]]

    def project(self, layer: str, x: Tensor, only_kv: bool) -> Tensor:
        """Gives U, Q, K and V, or the last two. U's SiLU is left to the gate, which reads it."""
        skipped = 2 * WIDTH.value if only_kv else 0
        y = functional.linear(x, *(t[skipped:] for t in self.affine(f"{layer}.uvqk")))
        active = y if only_kv else y[..., WIDTH.value :]
        grid = (y.shape[0] * y.shape[1], active.shape[2] // WIDTH.value)
        activate_kernel[grid](active, y.shape[2])
        return y

    def forward(
        self, batch: Batch, cache: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Gives the logits and the history's K and V. A shape's first call tunes the attention."""
        x = self.model.embed(batch, with_history=cache is None)
        users, history = x.shape[0], 2 * batch.items.shape[1]
        first = 0 if cache is None else history
        kept = list(cache or [])
        for index in range(LAYERS):
            layer = f"layers.{index}"
            normed = torch.empty_like(x)
            norm_kernel[(users * x.shape[1],)](x, *self.affine(f"{layer}.input_norm"), normed)
            if first < history and index == LAYERS - 1:
                kept.append(self.project(layer, normed, only_kv=True)[:, :history])
                x, normed = x[:, history:].contiguous(), normed[:, history:].contiguous()
                first = history
            uqkv = self.project(layer, normed, only_kv=False)
            if len(kept) == index:
                kept.append(uqkv[:, :history, 2 * WIDTH.value :])
            best = tune(users, x.shape[1], first, history, x.dtype)
            parts = attend(uqkv, kept[index], first, best.tile, best.span)
            gated = gate(
                uqkv, parts, self.affine(f"{layer}.output_norm"), first, history, best.span
            )
            x.view(-1, HIDDEN.value).addmm_(gated, self.weights[f"{layer}.proj.weight"].T)
        return self.model.head(x), kept
