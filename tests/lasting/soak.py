#!/usr/bin/env python3
"""Soaks lasting sessions on the simulator, across a lossy link, and checks results and memory.

Three sessions share one server. `calm` lasts throughout, and its programs and their `run`s are
killed. So does `rough`, where two commands run at once, kernels fault and hang, and the worker is
killed too. `brief` comes and goes, with the store, and its daemon is killed.
"""

import argparse
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
LINK = "delay=10ms,jitter=2ms,reorder=on,loss=2%,duplicate=0.5%,damage=0.1%"
PORT = 7441
BUILDS = 3
# Only a hang takes this long, in seconds.
PATIENCE = 240
# The least memory of the last quarter may exceed that of the second by this much.
SLACK_KIB = 1024
# What a command may be told when another's fault or a dead worker takes its GPU.
SHARED_CAUSES = "GPU fault|worker died|lost its GPU memory"


class Soak:
    """The client's end, which runs in its network namespace."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.folder = Path(arguments.inside)
        self.evenbeat = str(arguments.built / "evenbeat")
        self.counts: Counter[str] = Counter()
        self.samples: dict[str, list[dict[str, int]]] = {}
        self.daemons: dict[str, int] = {}
        self.failed = threading.Event()
        self.counting = threading.Lock()
        self.end = time.monotonic() + 60 * arguments.minutes
        log = self.folder / "server.log"
        while not log.exists() or "listening on" not in log.read_text():
            assert self.goes_on(), "the server did not start"
            time.sleep(0.1)
        self.server = int((self.folder / "server.pid").read_text())

    def run(self) -> None:
        try:
            for name in ["calm", "rough"]:
                assert self.up(name), f"{name} did not start"
            lanes = [self.calm, self.rough, self.rough, self.brief, self.sample]
            with ThreadPoolExecutor(len(lanes)) as pool:
                list(pool.map(self.repeat, lanes, range(len(lanes))))
            for name in ["calm", "rough"]:
                print(self.call("status", name).stdout)
        finally:
            for name in ["calm", "rough", "brief"]:
                self.call("down", "--now", name)
        self.judge()

    def goes_on(self) -> bool:
        return time.monotonic() < self.end and not self.failed.is_set()

    def repeat(self, step: Callable[[random.Random], None], lane: int) -> None:
        choices = random.Random(f"{self.arguments.seed} {lane}")
        try:
            while self.goes_on():
                try:
                    step(choices)
                except AssertionError as error:
                    print(f"FAILED: {error}", flush=True)
                    self.count("FAILURES")
                    assert self.counts["FAILURES"] < 10
        except BaseException:
            self.failed.set()
            raise

    def count(self, what: str, times: int = 1) -> None:
        with self.counting:
            self.counts[what] += times

    def call(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = [self.evenbeat, *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    def up(self, name: str) -> bool:
        """An outage may spoil a handshake."""
        server = ["--server", f"{os.environ['SERVER']}:{PORT}", "--key", "client.key"]
        server += ["--server-key", (self.folder / "server.public").read_text().strip()]
        life = f"{round(self.arguments.minutes) + 10}m"
        terms = ["--rate", self.arguments.rate, "--keep", name, "--max-duration", life]
        up = self.call("up", name, *server, *terms, "--grace=40s", "--wait=3m")
        if up.returncode != 0:
            assert re.search("handshake failed|timed out|link", up.stderr), up
            self.count("handshakes that an outage spoilt")
            return False
        status = self.call("status", name).stdout
        self.daemons[name] = int(re.findall(r"^process +(\d+)", status, re.M)[0])
        self.count("sessions")
        return True

    def calm(self, choices: random.Random) -> None:
        self.command("calm", choices, choices.choice(["", "", "", "", "program", "run"]))

    def rough(self, choices: random.Random) -> None:
        harms = ["", "", "", "", "", "program", "run", "worker", "faults", "ignores", "hangs"]
        self.command("rough", choices, choices.choice(harms))

    def brief(self, choices: random.Random) -> None:
        if not self.up("brief"):
            return
        for _ in range(choices.randint(1, 4)):
            self.command("brief", choices, "")
        end = choices.choice(["down", "down", "down", "down --now", "daemon"])
        if end == "daemon":
            self.command("brief", choices, "daemon")
            return
        down = self.call(*end.split(), "brief")
        assert down.returncode == 0 and "failed to verify, so" not in down.stderr, down
        self.count(f"ended by {end}")
        self.count("sessions that stored nothing new", "the store" not in down.stderr)

    def command(self, name: str, choices: random.Random, harm: str) -> None:
        """Runs one, does it a harm, and checks all that it says."""
        is_killed = harm in ["program", "run", "worker", "daemon"]
        scene = harm if harm and not is_killed else "check"
        seed = choices.randrange(1 << 31)
        rounds = 100_000 if is_killed else choices.randint(1, 4)
        job = f"./job-{choices.randrange(BUILDS)}"
        words = [self.evenbeat, "run", "--session", name, "--", job, scene, str(seed), str(rounds)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        run = subprocess.Popen(words, text=True, process_group=0, **pipes)
        watchdog = threading.Timer(PATIENCE, os.killpg, [run.pid, signal.SIGALRM])
        watchdog.start()
        pause = choices.random()
        said = ""
        for line in run.stdout:
            is_first = line == "right\n" and line not in said
            said += line
            if line == "hanging\n" or is_first and is_killed:
                time.sleep(pause)
                self.kill(name, harm, run.pid)
        status = run.wait()
        watchdog.cancel()
        own = {
            "": (0, "right"),
            "program": (-9, ""),
            "hangs": (-9, ""),
            "run": (-9, "that started it has ended"),
            "worker": (1, "worker died"),
            "daemon": (1, "the session's process died"),
            "faults": (1, "error: GPU fault"),
            "ignores": (125, "error: GPU fault"),
        }[harm]
        is_own = status == own[0] and own[1] in said
        is_shared = name == "rough" and status in [1, 125, -9] and re.search(SHARED_CAUSES, said)
        # A `run` that was killed cannot name another's fault, so there is only the error's code.
        is_shared = is_shared or name == "rough" and harm == "run" and "hipError" in said
        story = f"{shlex.join(words)} with harm {harm!r} gave {status}:\n{said[-3000:]}"
        assert "WRONG" not in said and (is_own or is_shared), story
        if status == 0:
            greetings = re.findall(r"the kernel of (\d+)", said)
            is_warned = "may be in another's output" in said
            assert said.count("right\n") == rounds and (greetings == [str(seed)] or is_warned), (
                story
            )
        self.count("commands")
        self.count(f"harm: {harm or 'none'}" if is_own else "failed by another's harm")
        self.count("rounds checked", said.count("right\n"))

    def kill(self, name: str, harm: str, run: int) -> None:
        victims = {"run": [run], "daemon": [self.daemons[name]], "worker": self.workers(1)}
        for victim in victims.get(harm, children(run)):
            try:
                os.kill(victim, signal.SIGKILL)
            except ProcessLookupError:
                pass

    def workers(self, gpu: int) -> list[int]:
        """The sessions have the GPUs in the order of their first starts."""
        return [
            pid for pid in children(self.server) if f"\0--index\0{gpu}\0" in read(pid, "cmdline")
        ]

    def sample(self, _: random.Random) -> None:
        watched = {f"daemon of {name}": [self.daemons[name]] for name in ["calm", "rough"]}
        watched |= {"server": [self.server], "worker of calm": self.workers(0)}
        for name, pids in watched.items():
            for status in filter(None, [read(pid, "status") for pid in pids]):
                fields = dict(re.findall(r"^(\w+):\s+(\d+)", status, re.M))
                if "RssAnon" in fields:
                    figures = {key: int(fields[key]) for key in ["RssAnon", "RssShmem", "Threads"]}
                    # Since Linux 6.2 the folder's size is their number.
                    figures["files"] = os.stat(f"/proc/{fields['Pid']}/fd").st_size
                    self.samples.setdefault(name, []).append(figures | {"pid": int(fields["Pid"])})
        time.sleep(0.5)

    def judge(self) -> None:
        for what, count in sorted(self.counts.items()):
            print(f"{count:7}  {what}")
        print("\nThe least in each quarter; memory is in KiB:")
        grown = []
        for name, samples in self.samples.items():
            quarter = len(samples) // 4
            print(f"{name}, in {len({sample['pid'] for sample in samples})} process(es)")
            for key in ["RssAnon", "RssShmem", "Threads", "files"]:
                parts = [samples[index * quarter :][:quarter] for index in range(4)]
                least = [min(sample[key] for sample in part) for part in parts]
                print(f"    {key:9}{least}")
                if least[3] > least[1] + (SLACK_KIB if key.startswith("Rss") else 8):
                    grown.append(f"{key} of the {name}")
        assert (
            not self.counts["FAILURES"]
            and "panicked" not in (self.folder / "server.log").read_text()
        )
        # In a shorter run, buffers are still being touched for the first time.
        assert not grown or self.arguments.minutes < 20, f"these grow: {grown}"


def read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def children(parent: int) -> list[int]:
    threads = [path.name for path in Path(f"/proc/{parent}/task").glob("*")]
    return [int(pid) for it in threads for pid in read(parent, f"task/{it}/children").split()]


def weather(arguments: argparse.Namespace) -> list[str]:
    """About once in two minutes, the link is out, very lossy, or behind another NAT port."""
    choices = random.Random(arguments.seed)
    changes = []
    for index, start in enumerate(range(40, round(60 * arguments.minutes) - 20, 120), 1):
        change = choices.choice(["loss=100%", "loss=100%", "loss=20%", f"nat={index % 256}"])
        changes += [f"--at={start}s:{change}", f"--at={start + choices.randint(2, 9)}s:loss=2%"]
    return changes


def start(arguments: argparse.Namespace, folder: Path) -> int:
    """Builds the program, and runs a server and this script at the two ends of the link."""
    evenbeat = arguments.built / "evenbeat"
    for build in range(BUILDS):
        flags = ["--offload-arch=gfx90a", "-std=c++17", "-O1", "-w", f"-DBUILD={2 * build + 3}"]
        subprocess.run(
            ["hipcc", *flags, HERE / "job.hip", "-o", folder / f"job-{build}"], check=True
        )
    for end in ["client", "server"]:
        public = subprocess.check_output([evenbeat, "keygen", "--out", folder / f"{end}.key"])
        (folder / f"{end}.public").write_bytes(public)
    serve = (
        f"echo $$ >server.pid; exec {shlex.quote(str(evenbeat))} serve --listen $SERVER:{PORT} "
        "--backend sim --gpus 3 --arena 64MiB --store store --key server.key "
        "--allow $(cat client.public) 2>server.log"
    )
    this = [sys.executable, __file__, *sys.argv[1:], f"--built={arguments.built}"]
    ends = [shlex.join(["sh", "-c", serve]), shlex.join([*this, f"--inside={folder}"]) + " 2>&1"]
    link = [f"--link={LINK}", f"--seed={arguments.seed}", *weather(arguments)]
    homes = {name: str(folder) for name in ["XDG_STATE_HOME", "XDG_RUNTIME_DIR"]}
    command = [arguments.built / "examples/network", *link, "run", *ends]
    ran = subprocess.run(
        command, cwd=folder, env=os.environ | homes, stderr=subprocess.PIPE, text=True
    )
    print(*[line for line in ran.stderr.splitlines() if "in each second" not in line], sep="\n")
    log = (folder / "server.log").read_text()
    print(f"{log.count('link is cut')} cuts and {log.count('has resumed')} resumptions")
    left = list(folder.glob("evenbeat-*"))
    assert not left, f"commands left files behind: {left}"
    if ran.returncode != 0:
        print(log[-3000:])
    return ran.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", default="5M", help="of each session")
    parser.add_argument(
        "--built",
        type=lambda text: Path(text).resolve(),
        default=HERE.parents[1] / "target/debug",
        help="the folder with evenbeat and examples/network",
    )
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        Soak(arguments).run()
        return
    print(f"seed {arguments.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(start(arguments, Path(folder)))


if __name__ == "__main__":
    main()
