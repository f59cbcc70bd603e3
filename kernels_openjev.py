"""Triton kernels for inference on a CUDA device. Each has a plain-torch twin, which training and other devices use."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

QUERY_BLOCK = 64
# Sizes and addresses that change from pass to pass, and must not cause another compilation.
_VARYING = {"tokens", "window", "limit", "key_ranges", "first", "last", "positions", "lanes", "history"}


@cache
def _triton_works() -> bool:
    try:  # This builds Triton's launcher, which takes a C compiler and Python's headers.
        return triton.runtime.driver.active.get_current_target().arch >= 80
    except Exception:
        return False


def can_fuse(device: torch.device) -> bool:
    """Off unless asked for, since these kernels have run only in Triton's interpreter and never on a GPU."""
    wanted = os.environ.get("OPENJEV_KERNELS") == "1"
    return wanted and device.type == "cuda" and not torch.is_grad_enabled() and _triton_works()


@cache
def _compiled(kernel: Callable[..., None]) -> Any:
    return triton.jit(
        kernel, do_not_specialize=[name for name in inspect.signature(kernel).parameters if name in _VARYING]
    )


class RelativeScores(NamedTuple):
    """DeBERTa's additions to `query[i] . key[j]`: `of_queries[h, i, r] + of_keys[h, j, r]`."""

    of_queries: Tensor  # [heads, tokens, table rows]
    of_keys: Tensor
    rows: Tensor  # r for each distance, from the furthest back to the furthest ahead


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Any,
    scale: float,
    window: int | None,
    relative: RelativeScores | None,
) -> Tensor:
    """Flash attention under a `Tree`, on [tokens, heads, width]. No mask or score matrix is ever stored."""
    tokens, heads, width = query.shape
    query, key, value = (
        x.to(value.dtype) if x.stride(2) == 1 else x.to(value.dtype).contiguous() for x in (query, key, value)
    )
    output = torch.empty_like(query, memory_format=torch.contiguous_format)
    plan = (tree.key_ranges, tree.first, tree.last, tree.positions, tree.lanes)
    padded_width = max(16, triton.next_power_of_2(width))
    with torch.cuda.device_of(query):
        _compiled(_attend)[len(tree.key_ranges), heads](
            query,
            key,
            value,
            output,
            *(x if x is None else x.to(query.device) for x in (*plan, *(relative or [None] * 3))),
            *(stride for x in (query, key, value) for stride in x.stride()[:2]),
            tokens,
            scale,
            window or 2**30,
            len(relative.rows) // 2 if relative else 0,
            relative.of_queries.shape[2] if relative else 0,
            GROUP=heads // key.shape[1],
            WIDTH=width,
            PADDED=padded_width,
            ROWS=QUERY_BLOCK,
            COLUMNS=32 if relative or padded_width * query.itemsize > 256 else 64,
            num_warps=8 if padded_width > 128 else 4,
            num_stages=1,
        )
    return output


def _attend(  # type: ignore[no-untyped-def]
    query, key, value, output, key_ranges, first, last, positions, lanes, of_queries, of_keys, distance_rows,
    q_token, q_head, k_token, k_head, v_token, v_head, tokens, scale, window, limit, table_rows,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    i, channels = block * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    real = i < tokens
    i = tl.minimum(i, tokens - 1)
    q = tl.load(query + i[:, None].to(tl.int64) * q_token + head * q_head + channels, channels < WIDTH, 0.0)
    q_positions = tl.load(positions + i).to(tl.int32)

    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    stop = tl.load(key_ranges + 2 * block + 1).to(tl.int32)
    for start in range(tl.load(key_ranges + 2 * block).to(tl.int32), stop, COLUMNS):
        j = start + tl.arange(0, COLUMNS)
        j_first, j_last = tl.load(first + j, j < stop, 0).to(tl.int32), tl.load(last + j, j < stop, 0).to(tl.int32)
        if tl.max(j_last) > block * ROWS:  # Otherwise these keys are all on branches that have ended.
            j = tl.minimum(j, stop - 1)
            distance = q_positions[:, None] - tl.load(positions + j).to(tl.int32)[None, :]
            seen = (j_first[None, :] <= i[:, None]) & (i[:, None] < j_last[None, :]) & (tl.abs(distance) < window)
            if lanes is not None:
                i_lane, j_lane = tl.load(lanes + i)[:, None], tl.load(lanes + j)[None, :]
                seen &= (i_lane == j_lane) | (i_lane == 0) | (j_lane == 0)

            wide_j = j[:, None].to(tl.int64)
            k = tl.load(key + wide_j * k_token + head // GROUP * k_head + channels, channels < WIDTH, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="tf32x3")
            if distance_rows is not None:
                row = tl.load(distance_rows + tl.minimum(tl.maximum(distance, -limit), limit) + limit)
                scores += tl.load(of_queries + (head * tokens + i[:, None]) * table_rows + row, seen, 0.0)
                scores += tl.load(of_keys + (head * tokens + j[None, :]) * table_rows + row, seen, 0.0)
            scores = tl.where(seen, scores * scale, -float("inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            v = tl.load(value + wide_j * v_token + head // GROUP * v_head + channels, channels < WIDTH, 0.0)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="tf32x3")
            top, total = new_top, total * shrink + tl.sum(weights, 1)

    place = (i[:, None].to(tl.int64) * tl.num_programs(1) + head) * WIDTH + channels
    tl.store(output + place, mixed / total[:, None], real[:, None] & (channels < WIDTH))


def convolve(x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
    """A depthwise convolution of [tokens, channels] by [channels, width], over each token's `history` and itself."""
    (tokens, channels), output = x.shape, torch.empty_like(x, memory_format=torch.contiguous_format)
    with torch.cuda.device_of(x):
        _compiled(_convolve)[triton.cdiv(tokens, 16), triton.cdiv(channels, 256)](
            x.contiguous(), weight.contiguous(), history, output, tokens, channels, len(history), 16, 256
        )
    return output


def _convolve(  # type: ignore[no-untyped-def]
    x, weight, history, output, tokens,
    CHANNELS: tl.constexpr, EARLIER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(EARLIER + 1):
        source = tl.load(history + tap * tokens + i, i < tokens, tokens) if tap < EARLIER else i
        factor = tl.load(weight + channels * (EARLIER + 1) + tap, channels < CHANNELS).to(tl.float32)
        total += factor * tl.load(x + source * CHANNELS + channels, (source < tokens) & (channels < CHANNELS), 0.0)
    tl.store(output + i * CHANNELS + channels, total, (i < tokens) & (channels < CHANNELS))
