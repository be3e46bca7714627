#!/usr/bin/env python3
"""Times a program from its command to its first result: natively, in a first run and in a second.

It needs an NVIDIA GPU, nvcc, torch and torchvision. Each mode starts with an empty store.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLASSIFY = """
import torch, torchvision
with torch.device("cuda"):
    print(torchvision.models.resnet50().eval()(torch.rand(1, 3, 224, 224)).argmax().item())
"""


def seconds(command: list[str]) -> float:
    """Until its first line. It then waits for the padding, after which the store is written."""
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        line = process.stdout.readline()
        taken = time.monotonic() - start
    if process.returncode or not line:
        sys.exit(f"{command[0]} failed")
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=["encrypted", "wire"])
    parser.add_argument("--evenbeat", default="evenbeat", help="the command")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        weights = f"{folder}/weights"
        source = Path(__file__).with_name("weights.cu")
        subprocess.run(["nvcc", "-O2", "-arch=native", source, "-o", weights], check=True)
        # Each has its command, the flags of its runs, and the rate of the first.
        programs = {
            "ResNet-50": ([sys.executable, "-u", "-c", CLASSIFY], [], "100M"),
            "4 GB of weights": ([weights], ["--keep=weights"], "10G"),
        }
        for name, (command, flags, first_rate) in programs.items():
            # The first run brings its files into the page cache.
            native = min(seconds(command) for _ in range(2))
            print(f"{name}: native {native:.1f} s", flush=True)
            for mode in args.modes:
                run = [args.evenbeat, "run", f"--mode={mode}", f"--store={folder}/{mode}", *flags]
                for turn, rate in (("first", first_rate), ("second", "100M")):
                    more = seconds([*run, f"--rate={rate}", "--", *command]) - native
                    print(f"{name}: {mode}, {turn} run at {rate}: {more:+.1f} s", flush=True)


if __name__ == "__main__":
    main()
