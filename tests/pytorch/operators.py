"""Runs PyTorch's own samples for each of its operators, and compares two such runs.

    operators.py run FOLDER [--part I/N] [--only PATTERN]
    operators.py compare NATIVE OTHER

It needs `expecttest`. Inputs are made on the CPU, so that every run has the same.
"""

import argparse
import collections
import itertools
import os
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

SAMPLES = 4
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4, "equal_nan": True}
LIBRARIES = re.compile("linalg|fft|sparse|mm|svd|cholesky|lu|qr|solve")


def to_gpu(value):
    if isinstance(value, torch.Tensor):
        return value.cuda()
    return "cuda" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def to_cpu(value):
    return (value if value.layout == torch.strided else value.to_dense()).detach().cpu().clone()


def spread(samples):
    samples = list(itertools.islice(samples, 100))
    return samples[:: -(-len(samples) // SAMPLES) or 1]


def samples_of(op):
    supported = op.supported_dtypes("cuda")
    wanted = [torch.float32, torch.float16, torch.int64, torch.bool, torch.complex64]
    dtypes = [dtype for dtype in wanted if dtype in supported][:1]
    if LIBRARIES.search(op.name):
        dtypes += [it for it in (torch.complex128, torch.bfloat16) if it in supported]
    for dtype in dtypes:
        yield from spread(op.sample_inputs("cpu", dtype))
    for layout in (torch.sparse_coo, torch.sparse_csr):
        if dtypes and op.supports_sparse_layout(layout):
            yield from spread(op.sample_inputs_sparse(layout, "cpu", dtypes[0]))


def outcome(op, sample):
    """The tensors that it gives, or its error. Also whether it drew random numbers on the GPU."""
    torch.manual_seed(0)
    before = torch.cuda.get_rng_state()
    try:
        first, args, kwargs = tree_map(to_gpu, (sample.input, sample.args, sample.kwargs))
        leaves = tree_leaves(op(first, *args, **kwargs))
        results = [to_cpu(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    except Exception as error:
        return str(error).partition("\n")[0]
    if op.name.endswith("_attention_forward"):
        # Their seeds are left unset if there is no dropout.
        results = [result for result in results if result.is_floating_point()]
    # Random numbers depend on the GPU's count of units, and fresh memory on its past.
    is_arbitrary = "empty" in op.name or "resize" in op.name
    is_arbitrary |= not torch.equal(before, torch.cuda.get_rng_state())
    return [torch.zeros_like(result) for result in results] if is_arbitrary else results


def run(folder, part, only):
    from torch.testing._internal.common_methods_invocations import op_db

    index, parts = map(int, part.split("/"))
    folder.mkdir(parents=True, exist_ok=True)
    for op in [op for op in op_db if re.search(only, op.full_name)][index::parts]:
        torch.manual_seed(0)
        outcomes = []
        try:
            outcomes.extend(outcome(op, sample) for sample in samples_of(op))
        except Exception as error:
            outcomes.append(f"no more samples: {error}")
        torch.save(outcomes, folder / op.full_name)
    return True


def verdict(native, other):
    pairs = [pair for pair in zip(native, other, strict=False) if not isinstance(pair[0], str)]
    if all(isinstance(theirs, str) for theirs in native):
        return "does not run natively", ""
    if len(native) != len(other):
        return "MISSING", ""
    is_exact = True
    for theirs, ours in pairs:
        if isinstance(ours, str):
            return "FAILS", ours
        try:
            torch.testing.assert_close(ours, theirs, **TOLERANCE)
        except AssertionError as error:
            return "DIFFERS", " ".join(str(error).split())
        try:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            is_exact = False
    return "equal" if is_exact else "close", ""


def compare(native, other):
    counts = collections.Counter()
    for file in sorted(native.iterdir()):
        ours = other / file.name
        found, why = verdict(torch.load(file), torch.load(ours) if ours.exists() else [])
        counts[found] += 1
        if found != "equal":
            print(f"{file.name}: {found} {why[:200]}")
    print(", ".join(f"{count} {found}" for found, count in counts.most_common()))
    return counts["equal"] > 0 and not any(found.isupper() for found in counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", choices=["run", "compare"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    # Some samples come in the order of a set of strings.
    if sys.flags.hash_randomization:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    warnings.simplefilter("ignore")
    if args.action == "run":
        sys.exit(not run(*args.folders, args.part, args.only))
    sys.exit(not compare(*args.folders))
