#!/usr/bin/env python3
"""CuPy's and JAX's collectives, with a rank on each GPU, all in this process."""

import os

import numpy as np


def with_cupy() -> None:
    import cupy as cp
    from cupy.cuda import nccl

    count = cp.cuda.runtime.getDeviceCount()
    ranks = nccl.NcclCommunicator.initAll(count)
    arrays = []
    for gpu in range(count):
        with cp.cuda.Device(gpu):
            arrays.append(cp.asarray(np.arange(1000, dtype=np.float32) + gpu))
    nccl.groupStart()
    for rank, array in zip(ranks, arrays, strict=True):
        at = array.data.ptr
        rank.allReduce(at, at, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    nccl.groupEnd()
    for array in arrays:
        assert (array.get() == count * np.arange(1000) + sum(range(count))).all()


def with_jax() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    count = jax.device_count()
    rows = np.arange(count * count * 100, dtype=np.float32).reshape(count, count, 100)
    ring = [(it, (it + 1) % count) for it in range(count)]

    def exchange(row: jax.Array) -> list[jax.Array]:
        return [
            jax.lax.psum(row, "gpus"),
            jax.lax.all_gather(row, "gpus"),
            jax.lax.all_to_all(row, "gpus", 0, 0),
            jax.lax.ppermute(row, "gpus", ring),
        ]

    found = jax.pmap(exchange, axis_name="gpus")(rows)
    wanted = [rows.sum(0), rows, rows.swapaxes(0, 1), np.roll(rows, 1, 0)]
    assert count > 1 and all((np.asarray(a) == b).all() for a, b in zip(found, wanted, strict=True))


if __name__ == "__main__":
    for check in (with_cupy, with_jax):
        check()
        print(f"{check.__name__}: ok", flush=True)
