#!/usr/bin/env python3
"""Times CUDA and PyTorch programs natively and through evenbeat, by turns, on one NVIDIA GPU.

It needs nvcc, torch, torchvision and transformers. `evenbeat bench` has the other figures.
"""

import argparse
import os
import select
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
LAUNCHES = ["launch-read", "launch-alone", "launch-run", "launch-model"]
CALLS = ["upload", "download", *LAUNCHES]
PREFETCHED = [f"{model}-prefetched" for model in ("resnet50", "inception3", "densenet121")]
MODELS = ["resnet50", "vit", "bert", "lstm", "resnet50-batch-1", "gpt2", "llama", "whisper"]
# A case is a speed, a round trip in milliseconds, and the steps to time. `models` is those above.
# A speed is `default`, a rate such as `10G`, or a schedule. A mode may come before it, and the SMs
# to reserve after it.
CASES = [
    ",".join(case)
    for mode in ("encrypted", "wire")
    for case in (
        [f"{mode}/10G", "0", *CALLS, "add-item", "models"],
        [f"{mode}/1G", "10", "models", *PREFETCHED],
        [f"{mode}/default", "10", "launch-run", "launch-model", "models"],
    )
]


class Program:
    """A process that times a step whenever it is asked to."""

    def __init__(self, command: list[str], patience: float) -> None:
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.patience = patience

    def ask(self, question: str) -> list[float]:
        """Gives nothing if the program has failed."""
        asks, answers = self.process.stdin, self.process.stdout
        assert asks and answers
        with suppress(BrokenPipeError, ValueError):
            asks.write(f"{question}\n".encode())
            if select.select([answers], [], [], self.patience)[0]:
                return [float(word) for word in answers.readline().split(b" ")]
        self.close()
        return []

    def time(self, step: str) -> float | None:
        return next(iter(self.ask(step)), None)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Case:
    mode: str
    speed: str
    units: str
    round_trip: int
    steps: list[str]
    # For each step, the median seconds natively and through evenbeat.
    medians: dict[str, tuple[float, float]] = field(default_factory=dict)

    @staticmethod
    def parse(text: str) -> "Case":
        speed, round_trip, *steps = text.split(",")
        mode, _, speed = speed.rpartition("/")
        speed, _, units = speed.partition(":")
        steps = [each for step in steps for each in (MODELS if step == "models" else [step])]
        return Case(mode or "encrypted", speed, units, int(round_trip), steps)

    def __str__(self) -> str:
        return f"{self.mode} on {self.speed}, with a round trip of {self.round_trip} ms"

    def flags(self) -> list[str]:
        speed = "--rate" if self.speed[:1].isdigit() else "--schedule"
        return [f"--mode={self.mode}", *([f"{speed}={self.speed}"] * (self.speed != "default"))]

    def bits_a_second(self) -> float | None:
        rate = "100M" if self.speed == "default" else self.speed
        return float(rate[:-1]) * {"M": 1e6, "G": 1e9}[rate[-1]] if rate[:1].isdigit() else None


@dataclass
class Session:
    """Programs join it by running under `prefix`."""

    prefix: list[str]
    daemon: int
    server: int
    worker: int

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the worker, whose padding would take turns on the GPU with the other programs."""
        os.kill(self.worker, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.worker, signal.SIGCONT)
            time.sleep(0.02)

    def cost(self) -> str:
        """The cores that it takes while idle, and the most memory that it has had."""
        pids = {"client": self.daemon, "server": self.server, "worker": self.worker}
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(2)
        return "; ".join(
            f"{name} {(cpu_seconds(pid) - before[name]) / 2:.2f} cores, {peak_mib(pid)} MiB"
            for name, pid in pids.items()
        )


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def child(pid: int, role: str) -> int:
    """The child of a process that runs `evenbeat ROLE`."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            if parent == pid and (folder / "cmdline").read_text().split("\0")[1:2] == [role]:
                return int(folder.name)
    sys.exit(f"process {pid} has no `evenbeat {role}`")


def listen(stack: ExitStack, command: list[str]) -> tuple[int, str]:
    """Starts a server or a relay on loopback, and gives its process and its address."""
    process = subprocess.Popen([*command, "--listen=127.0.0.1:0"], stderr=subprocess.PIPE)
    stack.callback(process.wait)
    stack.callback(process.kill)
    for line in map(bytes.decode, process.stderr or []):
        if "listening on" in line:
            return process.pid, line.split()[-1]
        print(line, end="", file=sys.stderr)
    sys.exit(f"{shlex.join(command)} did not start")


def cut_short(run: "subprocess.Popen[bytes]") -> None:
    """Ends `evenbeat run` without waiting for its padding."""
    while run.poll() is None:
        run.send_signal(signal.SIGINT)
        time.sleep(0.05)


def keygen(evenbeat: str, path: str) -> str:
    command = [evenbeat, "keygen", f"--out={path}"]
    return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()


def connect(stack: ExitStack, evenbeat: str, case: Case, keys: dict[str, str]) -> Session:
    """`keys` has the client's file and public key, and then the server's."""
    (our_file, ours), (their_file, theirs) = keys.items()
    serve = [evenbeat, "serve", "--backend=cuda", f"--key={their_file}", f"--allow={ours}"]
    serve += [f"--allow-mode={case.mode}", "--arena=30GiB"]
    serve += [f"--reserved-units={case.units}"] * bool(case.units)
    server, address = listen(stack, serve)
    # The server writes its store once the session has ended.
    stack.callback(time.sleep, 2)
    if case.round_trip:
        relay = [evenbeat, "relay", f"--to={address}", f"--delay={case.round_trip * 500}us"]
        address = listen(stack, relay)[1]
    command = [evenbeat, "run", f"--server={address}", f"--server-key={theirs}"]
    command += [f"--key={our_file}", *case.flags(), "--"]
    # This program only holds the session open, and shows how to join it.
    command += ["sh", "-c", "env | grep -E '^(EVENBEAT_|LD_)'; echo; exec sleep 1d"]
    run = subprocess.Popen(command, stdout=subprocess.PIPE)
    stack.callback(cut_short, run)
    prefix = ["env"]
    for line in map(bytes.decode, run.stdout or []):
        if line == "\n":
            return Session(prefix, child(run.pid, "daemon"), server, child(server, "worker"))
        prefix.append(line.removesuffix("\n"))
    sys.exit("the session did not start")


def show(step: str, seconds: float) -> str:
    if step in ("upload", "download"):
        return f"{(256 << 20) / seconds / 1e9:.2f} GB/s"
    return f"{seconds * 1e6:.2f} us" if seconds < 2e-3 else f"{seconds * 1e3:.1f} ms"


def compare(
    case: Case, step: str, programs: dict[str, Program], session: Session, pairs: int
) -> str:
    """One row: each side's median, and the median and range of its ratios to native."""
    times: dict[str, list[float]] = {side: [] for side in programs}
    first = []
    # Two rounds warm up.
    for turn in range(-2, pairs):
        for side, program in programs.items():
            with ExitStack() as stack:
                if side != "evenbeat":
                    stack.enter_context(session.paused())
                start, seconds = time.monotonic(), program.time(step)
                if seconds and turn == -2:
                    first.append(f"{side} {time.monotonic() - start:.1f} s")
                elif seconds and turn >= 0:
                    times[side].append(seconds)
    if times["native"] and times["evenbeat"]:
        native, ours = (statistics.median(times[side]) for side in ("native", "evenbeat"))
        case.medians[step] = native, ours
    cells = []
    for side, own in times.items():
        cells.append(f"{side} {show(step, statistics.median(own)) if own else 'fails'}")
        if side != "native" and len(own) == len(times["native"]) == pairs:
            ratios = [ours / native for ours, native in zip(own, times["native"], strict=True)]
            middle = statistics.median(ratios)
            cells[-1] += f", {middle:.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{step:<23} {' | '.join(cells)} | first use: {', '.join(first)}"


def alone(step: str, program: Program) -> str:
    """The median of three with no session open, since a paused one still keeps cores busy."""
    times = [seconds for _ in range(3) if (seconds := program.time(step))]
    return show(step, statistics.median(times)) if times else "fails"


def against_bounds(case: Case, traffic: dict[str, list[float]]) -> Iterator[str]:
    """No remote GPU beats the native time or the upload's, and a round trip for each read."""
    rate = case.bits_a_second()
    ratios = []
    for step, (native, ours) in case.medians.items():
        if rate and traffic.get(step):
            uploaded, reads = traffic[step]
            bound = max(native, uploaded * 8 / rate) + reads * case.round_trip / 1000
            ratios += [ours / bound] * (step in MODELS)
            facts = f"{uploaded / 1e6:.3f} MB up, {reads:g} reads"
            yield f"{step:<23} {facts}: {ours / bound:.2f} x its bound of {show(step, bound)}"
    if ratios:
        middle = statistics.median(ratios)
        yield f"{len(ratios)} models: median {middle:.2f}, worst {max(ratios):.2f}"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="[MODE/]SPEED[:SMS],MS,STEP...")
    parser.add_argument("--evenbeat", default="evenbeat", help="the command")
    parser.add_argument("--pairs", type=int, default=5, help="how often to time each step")
    parser.add_argument("--patience", type=float, default=300, help="the seconds allowed for one")
    parser.add_argument(
        "--peer",
        type=shlex.split,
        help="words before a command that run it through another system, for cases with no delay",
    )
    return parser.parse_args()


def main() -> None:
    args = parse()
    with ExitStack() as everything:
        folder = everything.enter_context(tempfile.TemporaryDirectory())
        # The sessions share a store, which starts empty.
        os.environ["XDG_CACHE_HOME"] = folder
        keys = {
            path: keygen(args.evenbeat, path) for path in (f"{folder}/ours", f"{folder}/theirs")
        }
        calls = f"{folder}/calls"
        subprocess.run(["nvcc", "-O2", "-arch=native", HERE / "calls.cu", "-o", calls], check=True)
        cases = [Case.parse(text) for text in args.cases]
        recorded = f"{folder}/launches"
        if any("launch-model" in case.steps for case in cases):
            with open(recorded, "w") as file:
                subprocess.run([sys.executable, HERE / "arguments.py"], stdout=file, check=True)
        commands = {True: [calls, recorded], False: [sys.executable, str(HERE / "steps.py")]}
        running: dict[tuple[str, ...], Program] = {}

        def program(stack: ExitStack, prefix: list[str], step: str) -> Program:
            command = (*prefix, *commands[step in CALLS])
            if command not in running:
                running[command] = Program(list(command), args.patience)
                stack.callback(running[command].close)
            return running[command]

        for case in cases:
            print(f"== {case}", flush=True)
            with ExitStack() as stack:
                session = connect(stack, args.evenbeat, case, keys)
                sides = {"native": (everything, []), "evenbeat": (stack, session.prefix)}
                if args.peer and not case.round_trip:
                    sides["peer"] = (everything, args.peer)
                for step in case.steps:
                    programs = {side: program(*how, step) for side, how in sides.items()}
                    print(compare(case, step, programs, session, args.pairs), flush=True)
                print(f"idle: {session.cost()}", flush=True)

        print("== with no session open", flush=True)
        steps = dict.fromkeys(step for case in cases for step in case.steps)
        for step in steps:
            prefixes = {"native": [], "peer": args.peer} if args.peer else {"native": []}
            programs = {side: program(everything, how, step) for side, how in prefixes.items()}
            cells = [f"{side} {alone(step, it)}" for side, it in programs.items()]
            print(f"{step:<23} {' | '.join(cells)}", flush=True)
        asked = [step for step in steps if step not in CALLS]
        traffic = {step: program(everything, [], step).ask(f"traffic {step}") for step in asked}
        for case in cases:
            print(f"== {case}", *against_bounds(case, traffic), sep="\n", flush=True)


if __name__ == "__main__":
    main()
