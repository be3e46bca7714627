#!/usr/bin/env python3
"""Tries the Jupyter kernel of docs/sessions.md on the simulator.

It needs ipykernel and jupyter_client.
    kernel.py [FOLDER WITH EVENBEAT]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jupyter_client import BlockingKernelClient, KernelManager

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60
ALLOCATE = """
import ctypes, os, time
hip = ctypes.CDLL("libamdhip64.so.6")
memory, word = ctypes.c_void_p(), ctypes.c_int()
assert hip.hipMalloc(ctypes.byref(memory), ctypes.c_size_t(32 << 20)) == 0
assert hip.hipMemsetD32(memory, 42, ctypes.c_size_t(1)) == 0
"""
READ = """
assert hip.hipMemcpyDtoH(ctypes.byref(word), memory, ctypes.c_size_t(4)) == 0
print(word.value)
"""
# A second SIGINT would break into the handling of the first.
SLEEP = """
try:
    print("sleeping", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    time.sleep(1)
    print("interrupted once")
"""


def evenbeat(*words: str) -> str:
    return subprocess.check_output(["evenbeat", *words], text=True)


def execute(manager: KernelManager, client: BlockingKernelClient, code: str) -> str:
    """Gives what a cell prints, and interrupts it if it says that it sleeps."""
    printed = []

    def hear(message: dict) -> None:
        printed.append(message["content"].get("text", ""))
        if "sleeping" in printed[-1]:
            manager.interrupt_kernel()

    reply = client.execute_interactive(code, output_hook=hear, timeout=PATIENCE)
    assert reply["content"]["status"] == "ok", reply["content"]
    return "".join(printed)


def await_status(words: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while words not in (status := evenbeat("status", "work")):
        assert time.monotonic() < deadline, status


def check() -> None:
    manager = KernelManager(kernel_name="evenbeat-work")
    manager.start_kernel()
    client = manager.client()
    try:
        for finished, is_killed in enumerate([False, True, False]):
            client.wait_for_ready(PATIENCE)
            assert execute(manager, client, ALLOCATE + READ) == "42\n"
            assert execute(manager, client, SLEEP) == "sleeping\ninterrupted once\n"
            assert execute(manager, client, READ) == "42\n"
            await_status(f"1 running, {finished} finished")
            await_status(" 32MiB / ")
            manager.restart_kernel(now=is_killed)
            await_status(" 0MiB / ")
        client.wait_for_ready(PATIENCE)
    finally:
        manager.shutdown_kernel()
    await_status("0 running, 4 finished")


def main() -> None:
    built = Path(sys.argv[1] if sys.argv[1:] else ROOT / "target/debug").resolve()
    folders = [built, Path(sys.executable).parent, os.environ["PATH"]]
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, PATH=os.pathsep.join(map(str, folders)))
        for name in ["XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"]:
            os.environ.pop(name, None)
        page = (ROOT / "docs/sessions.md").read_text()
        subprocess.run(
            ["sh", "-e", "-c", re.findall(r"## Jupyter.*?```sh\n(.*?)```", page, re.S)[0]],
            check=True,
        )
        evenbeat("up", "work", "--backend=sim", "--rate=10M", "--max-duration=10m")
        try:
            check()
        finally:
            evenbeat("down", "--now", "work")
    print("the kernel ran, was interrupted and was restarted, in one session")


if __name__ == "__main__":
    main()
