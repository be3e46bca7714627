"""A program whose input chooses its kernels. `same-loads.sh` runs it.

Usage:
    two_inputs.py a|b [compiled]

With `compiled` it also does work for which the libraries make kernels as it runs.
"""

import sys

import torch
import torch.nn.functional as F


def agrees(function, *shapes, dtype=torch.float32):
    """Runs a function on the GPU and on the CPU."""
    given = [torch.randn(shape).to(dtype) for shape in shapes]
    found = function(*(it.cuda() for it in given)).cpu()
    wanted = function(*(it.float() for it in given))
    assert (found - wanted).abs().max() <= 0.02 * wanted.abs().max()


def solve(matrix):
    return torch.linalg.cholesky(matrix @ matrix.T + 64 * torch.eye(64, device=matrix.device))


torch.manual_seed(0)
agrees(F.conv2d, (2, 8, 16, 16), (8, 8, 3, 3))
if sys.argv[1] == "a":
    agrees(lambda it: it.sort().values, (100_000,))
    agrees(torch.matmul, (512, 512), (512, 512))
    agrees(lambda it: F.batch_norm(it, None, None, it[0, :, 0, 0], it[1, :, 0, 0], True), (8,) * 4)
else:
    agrees(lambda it: it.cumsum(0).softmax(1), (300, 70))
    agrees(torch.matmul, (33, 4097), (4097, 129))
    agrees(solve, (64, 64))
if "compiled" in sys.argv:
    rows = 512 if sys.argv[1] == "a" else 8
    agrees(torch.matmul, (rows, 768), (768, 3072), dtype=torch.float16)
