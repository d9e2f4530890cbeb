#!/usr/bin/env python3
"""Times full-size jobs natively, under ulms, with save_on_cpu and with checkpointing."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path
from statistics import mean, median
from typing import Any

from child import GIB, MIB, WARM_UP_STEPS, Child, Outcome, python

JOBS = ["gpt2", "resnet", "llama", "bert", "decode", "vit", "lora", "lstm", "launches"]
PEERS = ["save_on_cpu", "checkpointing"]
# Budgets for ulms: none, a share of the native tensor peak, or a peer's own peak.
VARIANTS = ["fits", "4/5", "2/3", "1/2", "at-save_on_cpu", *PEERS]
ALL_VARIANTS = "fits, a fraction such as 1/3, PEER, at-PEER; PEER is " + " or ".join(PEERS)
CHILDREN_AHEAD = 6

# Milliseconds a step for a simulated pager that knows the future and compresses nothing, on an
# H100 whose link moved 43 GB/s in and 48 out.
ORACLE_LINK = 43 + 48
ORACLE = {
    "gpt2": {"4/5": 290, "2/3": 376, "1/2": 491, "at-save_on_cpu": 577},
    "llama": {"4/5": 553, "2/3": 764, "1/2": 1056, "at-save_on_cpu": 1425},
    "resnet": {"4/5": 131, "2/3": 196, "1/2": 276, "at-save_on_cpu": 417},
    "bert": {"4/5": 356, "2/3": 366, "1/2": 440},
    "decode": {"4/5": 116, "2/3": 124, "1/2": 166},
}
HEADINGS = ["job", "variant", "MiB", "ms", "x native", "oracle", "simulated", "GiB out", "GiB in"]
Run = tuple[str, str]  # A job and a variant.


def print_row(*cells: object, note: str = "") -> None:
    job, variant, *figures = cells
    print(f"{job:9}{variant:17}", *(f"{figure:>9}" for figure in figures), note, flush=True)


def start_up_milliseconds(command: list[str]) -> float:
    times = []
    for _ in range(21):
        start = time.perf_counter()
        subprocess.run(command, check=True)
        times.append(time.perf_counter() - start)
    return 1e3 * median(times)


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.native: dict[str, dict[str, Any]] = {}
        self.records: list[dict[str, Any]] = []
        self.failed = False

    def plan(self) -> list[Run]:
        """Runs that need no measured peak go first, so that the others can start up meanwhile."""
        jobs, variants = self.arguments.jobs, self.arguments.variants
        first = ["native", *(["fits"] if "fits" in variants else [])]
        first += ["traced"] if self.arguments.traces else []
        paged = [variant for variant in variants if variant not in ("fits", *PEERS)]
        runs = [(job, variant) for variant in first for job in jobs]
        return runs + [(job, variant) for job in jobs if job != "launches" for variant in paged]

    def budget(self, job: str, variant: str) -> int | None:
        """None until the peak that it depends on has been measured."""
        mode = variant.removeprefix("at-") if variant.startswith("at-") else "plain"
        measured = self.native.get(job, {}).get(mode)
        share = Fraction(variant) if mode == "plain" else 1
        return measured and int(measured["peak"] * share)

    def trace(self, job: str) -> str:
        return os.path.abspath(self.arguments.traces / f"{job}.trace")

    def start(self, job: str, variant: str) -> Child | None:
        command = python("timed_job.py", job, str(self.arguments.steps), "plain")
        ulms = [self.arguments.ulms, "run"]
        if variant == "native":
            wanted = {variant.removeprefix("at-") for variant in self.arguments.variants}
            return Child([*command, "link", *(peer for peer in PEERS if peer in wanted)])
        if variant == "fits":
            return Child(command, ulms)
        if variant == "traced":
            return Child(command, [*ulms, "--trace", self.trace(job)])
        budget = self.budget(job, variant)
        return Child(command, [*ulms, "--gpu-memory", str(budget)]) if budget else None

    def run(self) -> None:
        runs = self.plan()
        started: dict[Run, Child | None] = {}
        for index, run in enumerate(runs):
            for upcoming in runs[index : index + CHILDREN_AHEAD]:
                started[upcoming] = started.get(upcoming) or self.start(*upcoming)
            if child := started.pop(run):
                self.show(*run, child.finish(self.arguments.timeout))

    def simulated(self, job: str, budget: int, stats: Counter[str]) -> str:
        """A trace holds no data, so how well the pages packed comes from the measured run."""
        command = [self.arguments.ulms, "simulate", self.trace(job), "--json"]
        for way, speed in self.native[job].get("link", {}).items():
            command += [f"--link-{way}", str(speed)]
        compressed, unchanged = stats["bytes_saved_compressed"], stats["bytes_saved_unchanged"]
        if compressed or unchanged:
            copied = stats["bytes_in"] + stats["bytes_out"] - unchanged
            command += ["--compressed-to", str(1 - compressed / copied)]
            command += ["--unchanged", str(unchanged / stats["bytes_out"])]
        done = subprocess.run([*command, "--gpu-memory", str(budget)], capture_output=True)
        if done.returncode:
            return "failed"
        steps = json.loads(done.stdout)["step_seconds"]
        return f"{1e3 * mean(steps[WARM_UP_STEPS:]):.0f}" if steps[WARM_UP_STEPS:] else "no steps"

    def show(self, job: str, variant: str, outcome: Outcome) -> None:
        result = outcome.result
        self.records.append({"job": job, "variant": variant, **result, "stats": outcome.stats})
        if variant == "native":
            self.native[job] = result
        if outcome.status != 0:
            self.failed = True
            print_row(job, variant, note=f"FAILED: {outcome.failure()}")
        if "plain" not in result or "plain" not in self.native[job]:
            return
        native_ms, link = self.native[job]["plain"]["ms"], self.native[job].get("link", {})

        def row(label: str, mode: str, size: int, *more: str, note: str = "") -> None:
            ms = result[mode]["ms"]
            print_row(
                job, label, size // MIB, f"{ms:.1f}", f"{ms / native_ms:.2f}", *more, note=note
            )

        note = f"CUDA start {result['start_seconds']:.2f} s"
        if variant == "native":
            speeds = ", ".join(f"{speed:.1f} {way}" for way, speed in link.items())
            row("native", "plain", result["plain"]["peak"], note=f"{note}; link GB/s {speeds}")
            for peer in PEERS:
                if peer in result:
                    row(peer, peer, result[peer]["peak"])
            return
        budget = None if variant in ("fits", "traced") else self.budget(job, variant)
        oracle = simulated = "-"
        if link and variant in ORACLE.get(job, {}):
            at_this_link = ORACLE[job][variant] * ORACLE_LINK / (link["in"] + link["out"])
            oracle = f"{max(native_ms, at_this_link):.0f}"
        if budget and self.arguments.traces:
            simulated = self.simulated(job, budget, outcome.stats)
        moved = [
            outcome.stats[key] / self.arguments.steps / GIB for key in ("bytes_out", "bytes_in")
        ]
        if budget:
            note = "steps " + " ".join(f"{ms:.0f}" for ms in result["plain"]["steps"])
        size = budget or outcome.stats["peak_device_bytes"]
        row(
            f"ulms {variant}",
            "plain",
            size,
            oracle,
            simulated,
            *map("{:.1f}".format, moved),
            note=note,
        )


def variant(text: str) -> str:
    if text.removeprefix("at-") not in PEERS and text != "fits" and Fraction(text) <= 0:
        raise ValueError(text)
    return text


def main() -> bool:
    epilog = """ms is the mean from the third step on. The oracle is scaled to this run's link, and
        never below the native time. GiB moved are per step, over all steps."""
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("ulms", type=os.path.abspath, help="the path of the ulms command")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--variants", nargs="*", type=variant, default=VARIANTS, help=ALL_VARIANTS)
    parser.add_argument("--steps", type=int, choices=range(3, 1000), default=5, metavar="N")
    parser.add_argument("--traces", type=Path, help="record traces in this folder, and simulate")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    parser.add_argument("--dry-run", action="store_true", help="try the scripts on the CPU")
    arguments = parser.parse_args()
    if arguments.dry_run:
        os.environ["GPU_TESTS_DRY_RUN"] = "1"
    bare, wrapped = map(start_up_milliseconds, (["true"], [arguments.ulms, "run", "true"]))
    print(f"`true` starts in {bare:.1f} ms, and `ulms run true` in {wrapped:.1f}")
    print_row(*HEADINGS)
    benchmark = Benchmark(arguments)
    benchmark.run()
    if arguments.json:
        arguments.json.write_text(json.dumps(benchmark.records, indent=1))
    return not benchmark.failed


if __name__ == "__main__":
    sys.exit(not main())
