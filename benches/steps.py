"""Does PyTorch's work for `run.py`, and answers each line of its input with one of numbers.

A line with the name of a step asks for its seconds. One with `traffic NAME` asks for the bytes that
the step uploads, and the reads that it makes.
"""

import functools
import json
import sys
import tempfile
import time

import torch
import transformers
from models import WORK, Steps


@functools.cache
def prepared(name: str) -> Steps:
    return WORK[name]()


def seconds(name: str) -> float:
    """The mean of as many steps as begin in 0.15 s. The first time, it includes setting them up."""
    start = time.perf_counter()
    count = 0
    while count == 0 or time.perf_counter() < start + 0.15:
        count += prepared(name)()
    return (time.perf_counter() - start) / count


def traffic(name: str) -> tuple[float, float]:
    """The profiler slows all later launches, so ask for this last."""
    steps = prepared(name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        count = steps()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        with open(trace.name) as written:
            events = json.load(written)["traceEvents"]
    copies = [event for event in events if event.get("cat") == "gpu_memcpy"]
    uploaded = sum(copy["args"]["bytes"] for copy in copies if "HtoD" in copy["name"])
    return uploaded / count, sum("DtoH" in copy["name"] for copy in copies) / count


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    for line in sys.stdin:
        *asks_traffic, name = line.split()
        print(*(traffic(name) if asks_traffic else [seconds(name)]), flush=True)
