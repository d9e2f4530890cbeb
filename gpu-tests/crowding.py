#!/usr/bin/env python3
"""Checks that jobs on a crowded or shared card are no worse off under ulms. It fills the card."""

import argparse
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from fnmatch import fnmatch
from functools import partial
from statistics import median
from typing import Any

from cases.tenant import Tenant
from child import GIB, HERE, MIB, Child, Outcome, python
from correctness import passes, require

PATIENCE = 60
ALLOWED_SLOWDOWN, ALLOWED_CACHE_SLOWDOWN, ALLOWED_LASTING_SLOWDOWN = 1.1, 1.2, 1.02
USUAL_ROWS, LONG_ROWS = 4096, 32768
# Those of 64 MiB in a GiB.
BLOCKS = 16


class Job:
    """A case that answers calls, in a process of its own."""

    def __init__(self, start: list[str], module: str = "tenant") -> None:
        command = [*start, *python("-m", "cases", module, "serve")]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=HERE)

    def ask(self, name: str, *arguments: int) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([name, *arguments]), file=self.process.stdin, flush=True)
        is_ready = select.select([self.process.stdout], [], [], PATIENCE)[0]
        answer = self.process.stdout.readline() if is_ready else ""
        require(answer, f"no answer to {name}")
        return json.loads(answer)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Scene(ExitStack):
    """The jobs of one case, and the ballast that shrinks the card for them."""

    def __init__(self, ulms: str, ballast: Tenant, gib: int) -> None:
        super().__init__()
        self.ulms, self.ballast, self.gib = ulms, ballast, gib
        self.callback(ballast.release)

    def start(self, native: bool = False) -> Job:
        job = Job([] if native else [self.ulms, "run", "--"])
        self.callback(job.end)
        job.ask("step")
        return job

    def leave(self, gib: float) -> None:
        surplus = self.ballast.free_memory() - int(gib * self.gib)
        self.ballast.allocate(1, surplus - surplus % (2 * MIB))

    def allocate(self, job: Job, gib: float) -> None:
        job.ask("allocate", int(gib * BLOCKS), self.gib // BLOCKS)

    def figures(self, key: str, *jobs: Job) -> list[float]:
        """In GiB, from `ulms top`."""
        rows = json.loads(subprocess.check_output([self.ulms, "top", "--json"]))
        by_process = {row["pid"]: row[key] for row in rows}
        return [round(by_process[job.process.pid] / self.gib, 2) for job in jobs]

    def wait_for(self, condition: Callable[[], bool], seconds: float, failure: str) -> float:
        began = time.monotonic()
        while not condition():
            require(time.monotonic() - began < seconds, failure)
            time.sleep(0.05)
        return time.monotonic() - began

    def native_step(self, gib: float) -> float:
        job = self.start(native=True)
        self.allocate(job, gib)
        seconds = job.ask("best_step")
        job.end()
        return seconds


def as_fast(job: Job, native: float) -> str:
    ratio = job.ask("best_step") / native
    require(ratio <= ALLOWED_SLOWDOWN, f"a step takes {ratio:.2f} times the native time")
    return f"x{ratio:.2f}"


def full_card(scene: Scene) -> str:
    native, job = scene.native_step(2.25), scene.start()
    scene.leave(2.4)
    scene.allocate(job, 2.25)
    require(scene.figures("peak_host_bytes", job) == [0], "it pinned memory")
    speed = as_fast(job, native)
    job.ask("grow_stacks", 4096)
    require(job.ask("is_intact"), "its data is wrong")
    return f"{speed}; {scene.figures('device_bytes', job)} GiB on the card after its stacks grew"


def neighbour_leaves(scene: Scene) -> str:
    native, job = scene.native_step(2), scene.start()
    scene.leave(1)
    scene.allocate(job, 2)
    job.ask("step")
    scene.ballast.release()
    seconds = scene.wait_for(lambda: scene.figures("host_bytes", job) == [0], 2, "it still pages")
    require(job.ask("is_intact"), "its data is wrong")
    return f"{as_fast(job, native)} after {seconds:.1f} s"


def idle_job_yields(scene: Scene) -> str:
    notebook = scene.start()
    scene.leave(4.1)
    scene.allocate(notebook, 4)
    job = scene.start()
    scene.allocate(job, 2.5)
    job.ask("keep_busy")
    has_all = partial(scene.figures, "device_bytes", job)
    seconds = scene.wait_for(lambda: has_all()[0] >= 2.5, 10, "the busy job lacks memory")
    require(notebook.ask("is_intact") and job.ask("is_intact"), "data is wrong")
    return f"the busy job had all of its memory after {seconds:.1f} s"


def four_workers(scene: Scene) -> str:
    scene.leave(10)
    workers = []
    for _ in range(4):
        workers.append(scene.start())
        scene.allocate(workers[-1], 3)
        workers[-1].ask("keep_busy")
    held = partial(scene.figures, "device_bytes", *workers)
    seconds = scene.wait_for(lambda: min(held()) >= 1.5, 10, "a worker has under 1.5 GiB")
    text = f"{held()} GiB after {seconds:.1f} s"
    require(all(worker.ask("is_intact") for worker in workers), "data is wrong")
    return text


def host_limit(scene: Scene) -> str:
    options = ["run", "--gpu-memory", "64MiB", "--host-memory", "64MiB"]
    child = Child(python("-m", "cases", "tenant", "serve"), [scene.ulms, *options])
    outcome = child.finish(PATIENCE, json.dumps(["allocate", 8, 32 * MIB]))
    lines = [line for line in outcome.stderr.splitlines() if "--host-memory" in line]
    require(len(lines) == 1 and "status 2" in outcome.stderr, outcome.failure())
    return lines[0]


def rare_batch(scene: Scene) -> str:
    """The host's speed drifts, so the job takes turns with a native one, a few steps at a time."""
    job = Job([scene.ulms, "run", "--gpu-memory", "1GiB", "--"], "batches")
    native = Job([], "batches")
    scene.callback(job.end)
    scene.callback(native.end)

    def one_turn() -> float:
        ours, theirs = (median(it.ask("seconds", USUAL_ROWS, 5)) for it in (job, native))
        return float(ours / theirs)

    ratios = [median(one_turn() for _ in range(40))]
    for _ in range(3):
        require(job.ask("loss", LONG_ROWS) == native.ask("loss", LONG_ROWS), "the losses differ")
        ratios.append(median(one_turn() for _ in range(40)))
    require(scene.figures("peak_host_bytes", job)[0] > 0, "it never paged")
    text = "before, and after each long batch: " + " ".join(f"x{it:.3f}" for it in ratios)
    require(max(ratios) <= ALLOWED_LASTING_SLOWDOWN, text)
    return text


def figures_of(function: str, ulms: list[str]) -> Outcome:
    # A failure then shows what ulms did.
    child = Child(python("-m", "cases", "figures", function), ulms, {"ULMS_LOG_LEVEL": "info"})
    outcome = child.finish(2 * PATIENCE)
    require(outcome.result.get("is_right"), f"{outcome.result}; {outcome.failure()}")
    return outcome


def framework(function: str, budget: str, pages: bool, scene: Scene) -> str:
    outcome = figures_of(function, [scene.ulms, "run", "--gpu-memory", budget])
    pinned = outcome.stats["peak_host_bytes"] // MIB
    require(pinned > 0 if pages else pinned < 256, f"it pinned {pinned} MiB")
    text = f"{outcome.result}; {pinned} MiB pinned"
    if seconds := outcome.result.get("seconds"):
        ratio = seconds / figures_of(function, []).result["seconds"]
        text += f"; x{ratio:.2f}"
        require(ratio <= ALLOWED_CACHE_SLOWDOWN, text)
    return text


CASES: dict[str, Callable[[Scene], str]] = {
    "card-full": full_card,
    "card-neighbour-leaves": neighbour_leaves,
    "card-idle-job": idle_job_yields,
    "card-four-workers": four_workers,
    "host-limit": host_limit,
    "torch-cache": partial(framework, "torch_cache", "1GiB", False),
    "cupy-cache": partial(framework, "cupy_cache", "1GiB", False),
    "server": partial(framework, "server", "2GiB", False),
    "jax-limit": partial(framework, "jax_limit", "2GiB", False),
    "device-map": partial(framework, "device_map", "512MiB", True),
    "rare-batch": rare_batch,
}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {' '.join(CASES)}.")
    parser.add_argument("ulms", type=os.path.abspath, help="the path of the ulms command")
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases, or patterns of them")
    parser.add_argument("--gib", type=int, default=GIB, help="bytes that stand for a GiB of card")
    arguments = parser.parse_intermixed_args()
    names = [name for name in CASES if any(fnmatch(name, it) for it in arguments.patterns)]
    if not names:
        parser.error("no case matches")
    ballast, passed = Tenant(), []
    for name in names:
        with Scene(arguments.ulms, ballast, arguments.gib) as scene:
            passed.append(passes(name, partial(CASES[name], scene)))
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
