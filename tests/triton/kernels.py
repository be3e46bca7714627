"""Kernels for `checks.py`. They say nothing of layouts, which are the compiler's business."""

import triton
import triton.language as tl


@triton.jit
def product(c, a, b, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for first in range(0, k, STEP):
        steps = first + tl.arange(0, STEP)
        left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), 0.0)
        right = tl.load(b + steps[:, None] * n + columns, (steps[:, None] < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums, PRECISION, out_dtype=sums.dtype)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def scaled_product(c, a, a_scales, b, b_scales, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    """Of 64 rows by 64 columns. Two values of `e2m1` share a byte."""
    A_BYTES: tl.constexpr = K // 2 if A == "e2m1" else K
    B_BYTES: tl.constexpr = K // 2 if B == "e2m1" else K
    lines = tl.arange(0, 64)
    left = tl.load(a + lines[:, None] * A_BYTES + tl.arange(0, A_BYTES)[None, :])
    right = tl.load(b + tl.arange(0, B_BYTES)[:, None] * 64 + lines[None, :])
    scales = lines[:, None] * (K // 32) + tl.arange(0, K // 32)[None, :]
    sums = tl.dot_scaled(left, tl.load(a_scales + scales), A, right, tl.load(b_scales + scales), B)
    tl.store(c + lines[:, None] * 64 + lines[None, :], sums)


@triton.jit
def attention(out, q, k, v, length, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Causal, with a running softmax. The second axis of the grid counts heads."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + head + rows[:, None] * WIDTH)
    most = tl.full((TILE,), -float("inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        columns = first + tl.arange(0, TILE)
        keys = tl.load(k + head + columns[:, None] * WIDTH)
        scores = tl.dot(queries, keys.T) * WIDTH**-0.5
        scores = tl.where(rows[:, None] >= columns[None, :], scores, -float("inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights = tl.exp(scores - new_most[:, None])
        decay = tl.exp(most - new_most)
        values = tl.load(v + head + columns[:, None] * WIDTH)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        most = new_most
    tl.store(out + head + rows[:, None] * WIDTH, sums / total[:, None])
