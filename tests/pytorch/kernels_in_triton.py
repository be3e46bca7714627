"""Kernels for `checks.py`. Triton finds its names among a module's globals."""

import triton
import triton.language as tl


@triton.jit
def softmax(result, rows, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(rows + places, columns < width, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(result + places, powers / tl.sum(powers), columns < width)


@triton.jit
def transpose(result, given):
    row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
    result.store([column, row], given.load([row, column]).T)
