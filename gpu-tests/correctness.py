#!/usr/bin/env python3
"""Runs real programs natively and under `ulms run --gpu-memory 512MiB`, and compares results."""

import argparse
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from card import Card
from catalog import CASES, MODELS, NVCC_PROGRAMS, Case
from child import GIB, HERE, MIB, Child, Outcome, python
from loader import behind_loader

BUDGET = 512 * MIB
TOLERANCE = 5e-3
ALLOWED_SLOWDOWN, ALLOWED_GROWTH = 1.1, 32 * MIB


class Failure(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compare(native: dict[str, Any], paged: dict[str, Any]) -> None:
    keys = [key for key in native if key.startswith("digest") or key == "values"]
    require(keys, "the native run reported nothing")
    for key in [*keys, "status"]:
        same = native[key] == paged.get(key)
        if key == "values" and len(native[key]) == len(paged.get(key, [])):
            same = all(map(partial(math.isclose, rel_tol=TOLERANCE), native[key], paged[key]))
        require(same, f"{key} is {paged.get(key)}, and natively {native[key]}")


def describe(outcome: Outcome) -> str:
    stats = outcome.stats
    return (
        f"{stats['peak_allocated_bytes'] // MIB:5} MiB allocated,"
        f" {stats['peak_device_bytes'] // MIB:4} on the GPU,"
        f" {stats['bytes_out'] // MIB:6} out, {stats['in_place_launches']:4} in place,"
        f" {stats['hidden_pointer_launches']:4} hidden, {stats['relayed_calls']:5} relayed,"
        f" {outcome.seconds:3.0f} s"
    )


class Suite:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder, self.compiling = arguments, folder, threading.Lock()
        self.unlimited = [arguments.ulms, "run"]
        self.limited = [*self.unlimited, "--gpu-memory", str(BUDGET)]
        saved = arguments.native_results
        self.native: dict[str, Any] = json.loads(saved.read_text()) if saved.exists() else {}

    def compiled(self, name: str) -> str:
        program, source = self.folder / name, HERE / "cases" / f"{name}.cu"
        nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        command = [nvcc, "-arch=native", "-o", program, source, "-lcublas", "-lcublasLt", "-lcuda"]
        with self.compiling:
            if not program.exists():
                subprocess.run(list(map(str, command)), check=True, timeout=120)
        return str(program)

    def command(self, case: Case) -> list[str]:
        if case.module in NVCC_PROGRAMS:
            return [self.compiled(case.module), case.function]
        launcher = []
        if case.ranks:
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return python(*launcher, "-m", "cases", case.module, case.function)

    def run(self, case: Case, ulms: list[str], extra_seconds: float = 0) -> Outcome:
        env = behind_loader(case.env)
        child = Child(self.command(case), [*ulms, *case.options] if ulms else [], env)
        outcome = child.finish(self.arguments.timeout + extra_seconds)
        outcome.result["status"] = outcome.status
        where = "under ulms" if ulms else "natively"
        require(outcome.status in case.statuses, f"{where}: {outcome.failure(self.arguments.tail)}")
        if ulms and not self.arguments.dry_run:
            # A process that a signal ends may write no statistics.
            killed_while_paging = outcome.status and "paging" in outcome.stderr
            require(outcome.stats["bytes_out"] or killed_while_paging, "nothing was paged out")
        return outcome

    def natively(self, name: str) -> dict[str, Any]:
        if name not in self.native:
            self.native[name] = self.run(CASES[name], []).result
        return self.native[name]

    def same_result(self, name: str) -> str:
        with ThreadPoolExecutor(1) as beside:
            native = beside.submit(self.natively, name)
            paged = self.run(CASES[name], self.limited)
        compare(native.result(), paged.result)
        note = f"status {paged.status} both ways" if paged.status else paged.result.get("note")
        return describe(paged) + (f"; {note}" if note else "")

    def explained(self) -> str:
        """The case that `--map-all-for` cures, without it."""
        child = Child(self.command(CASES["nvcc-flipped"]), self.limited)
        outcome = child.finish(self.arguments.timeout)
        wanted = ["cudaErrorIllegalAddress", "may be the cause", "mix_flipped", "ULMS_MAP_ALL_FOR"]
        require(all(text in outcome.stderr for text in wanted), outcome.failure())
        return "an illegal address, with the kernel's name and the setting"

    def graph_rounds(self) -> str:
        run = partial(self.run, Case("long", "graph_rounds"))
        with ThreadPoolExecutor(2) as both:
            native, paged = (outcome.result for outcome in both.map(run, [[], self.limited]))
        compare(native, paged)
        native_growth, growth = (it["resident"][-1] - it["resident"][1] for it in (native, paged))
        text = f"resident memory grew {growth // MIB} MiB, and natively {native_growth // MIB}"
        require(growth <= native_growth + ALLOWED_GROWTH, text)
        return text

    def within_budget(self, name: str) -> str:
        """The context is what the native run used beyond PyTorch's own allocations."""
        native, native_peak = Card().peak_during(lambda: self.run(CASES[name], []))
        paged, paged_peak = Card().peak_during(lambda: self.run(CASES[name], self.limited))
        compare(native.result, paged.result)
        context = native_peak - native.result["reserved"]
        used = paged_peak - context
        text = f"the card counted {used // MIB} MiB beyond a context of {context // MIB}"
        require(used <= BUDGET, text)
        return f"{describe(paged)}; {text}"

    def whole_card(self) -> str:
        native = self.run(Case("long", "whole_card", statuses=(1,)), [])
        require("OutOfMemoryError" in native.stderr, f"natively: {native.failure()}")
        paged = self.run(Case("long", "whole_card"), self.unlimited)
        peak, total = paged.result["tensor_peak"] / GIB, Card().memory()[0] / GIB
        return f"{describe(paged)}; {peak:.1f} GiB of tensors on a card of {total:.1f}"

    def soak(self) -> str:
        seconds = self.arguments.soak_seconds
        env = {"SOAK_SECONDS": str(seconds), "SOAK_ULMS": self.arguments.ulms}
        waiting = Child(self.command(Case("long", "soak")))
        paged = self.run(Case("long", "soak", env), self.limited, seconds)
        cycles = paged.result["cycles"]
        native = waiting.finish(self.arguments.timeout + seconds, str(len(cycles)))
        require(native.status == 0, f"natively: {native.failure()}")
        compare({**native.result, "status": 0}, paged.result)
        quarter = len(cycles) // 4
        early, late = (
            {key: median(cycle[key] for cycle in part) for key in cycles[0]}
            for part in (cycles[quarter : 2 * quarter], cycles[-quarter:])
        )
        slowdown = late.pop("seconds") / early["seconds"]
        growth = {key: late[key] - early[key] for key in late}
        tenths = [cycles[len(cycles) * n // 10 :][: len(cycles) // 10 + 1] for n in range(10)]
        times = " ".join(f"{median(one['seconds'] for one in part):.3f}" for part in tenths)
        text = f"{len(cycles)} cycles, by tenths of the run {times} s each;"
        text += f" second to last quarter: step time x{slowdown:.3f}, "
        text += ", ".join(f"{key} {size / MIB:+.0f} MiB" for key, size in growth.items())
        require(slowdown <= ALLOWED_SLOWDOWN and max(growth.values()) <= ALLOWED_GROWTH, text)
        return f"{describe(paged)}; {text}"


# These measure the whole card or break their context, so they run alone, and only when named.
SERIAL: dict[str, Callable[[Suite], str]] = {
    **{f"budget-{model}": partial(Suite.within_budget, name=model) for model in MODELS},
    "whole-card": Suite.whole_card,
    "soak": Suite.soak,
    "graph-rounds": Suite.graph_rounds,
    "explained": Suite.explained,
}


def passes(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok   {name:20} {check()}\n", end="", flush=True)
    except Failure as failure:
        print(f"FAIL {name:20} {failure}\n", end="", flush=True)
        return False
    return True


def parse_arguments() -> argparse.Namespace:
    epilog = f"Cases: {' '.join(CASES)}. Only when named: {' '.join(SERIAL)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("ulms", type=os.path.abspath, help="the path of the ulms command")
    parser.add_argument("names", nargs="*", default=list(CASES), help="cases, or patterns of them")
    parser.add_argument("--jobs", type=int, default=6, help="cases run at once")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    parser.add_argument("--tail", type=int, default=8, help="lines shown of a failure")
    parser.add_argument("--soak-seconds", type=float, default=300)
    parser.add_argument("--native-results", type=Path, help="a file that keeps them between runs")
    parser.add_argument("--dry-run", action="store_true", help="try the scripts on the CPU")
    arguments = parser.parse_intermixed_args()
    known = [*CASES, *SERIAL]
    for pattern in arguments.names:
        if not any(fnmatch(name, pattern) for name in known):
            parser.error(f"no case matches {pattern}")
    arguments.names = [name for name in known if any(fnmatch(name, p) for p in arguments.names)]
    return arguments


def main() -> bool:
    arguments = parse_arguments()
    names = [name for name in arguments.names if name in CASES]
    os.environ["OMP_NUM_THREADS"] = "1"
    if arguments.dry_run:
        os.environ["GPU_TESTS_DRY_RUN"] = "1"
        names = [name for name in names if not CASES[name].needs_cuda]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        arguments.native_results = arguments.native_results or Path(folder, "native.json")
        suite = Suite(arguments, Path(folder))
        running = []
        for name in names:
            running.append(pool.submit(passes, name, partial(suite.same_result, name)))
        passed = [future.result() for future in as_completed(running)]
        arguments.native_results.write_text(json.dumps(suite.native))
        serial = [name for name in arguments.names if name in SERIAL]
        passed += [passes(name, partial(SERIAL[name], suite)) for name in serial]
    print(f"{sum(passed)} of {len(passed)} passed")
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
