"""The benchmark's child: `timed_job.py JOB STEPS [PEER...] [link]`.

It loads its libraries, says that it is ready, and waits for a line of input. Then it times the job
as it is, and a fresh copy under each peer.
"""

import gc
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench import peers
from bench.catalog import JOBS
from child import GIB, MIB, report
from jobs import DEVICE, DRY_RUN

# Libraries keep some workspaces. More than this is a job that was not freed.
MOST_LEFT_OVER = 256 * MIB


def time_when_idle() -> float:
    if not DRY_RUN:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time_when_idle() - start


def link_speed() -> dict[str, float]:
    """GB/s of pinned copies: in, out, and each way when both run."""
    size, repeats = 256 << 20, 4
    hosts = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    inward = (torch.cuda.Stream(), hosts[0].to(DEVICE), hosts[0])
    outward = (torch.cuda.Stream(), hosts[1], hosts[1].to(DEVICE))

    def copy(directions: Sequence[Any]) -> None:
        for stream, destination, source in [*directions] * repeats:
            with torch.cuda.stream(stream):
                destination.copy_(source, non_blocking=True)

    return {
        name: size * repeats / min(seconds_of(partial(copy, directions)) for _ in range(2)) / 1e9
        for name, directions in {
            "in": [inward],
            "out": [outward],
            "both": [inward, outward],
        }.items()
    }


def bytes_written() -> int:
    """By this process, to any file."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["wchar"])


def make(name: str) -> Any:
    return getattr(importlib.import_module(f"jobs.{JOBS[name].module or name}"), name)()


def measure(name: str, steps: int, set_up: Callable[[Any], None]) -> dict[str, Any]:
    from cases.common import digest

    gc.collect()
    torch.cuda.empty_cache()
    if (left := torch.cuda.memory_allocated()) > MOST_LEFT_OVER:
        raise RuntimeError(f"an earlier run still holds {left // MIB} MiB, which spoils the peak")
    torch.manual_seed(0)
    began = time.perf_counter()
    job = make(name)
    set_up(job)
    times: list[float] = []
    outputs: list[Tensor] = []
    written: list[int] = []
    start = time_when_idle()

    def after_step(output: Tensor) -> None:
        nonlocal start
        times.append(1e3 * (time_when_idle() - start))
        outputs.append(output.to("cpu", copy=True))
        written.append(bytes_written())
        # The model was built on the card, which must not count against a peer that moves it away.
        if len(times) == 1 and not DRY_RUN:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()

    job.run(steps, after_step)
    peak = GIB if DRY_RUN else job.peak_bytes()
    # A peer's hooks can keep the weights alive, in cycles that the collector cannot see.
    for weight in job.model.parameters():
        if weight.is_cuda:
            weight.untyped_storage().resize_(0)
    seconds = time.perf_counter() - began
    return {"steps": times, "peak": peak, "seconds": seconds, "written": written, **digest(outputs)}


def prepare(name: str, chosen: Sequence[str]) -> None:
    """Does the slow parts of starting, which need almost none of the card."""
    # This makes PyTorch deterministic, so that runs can be compared bit for bit.
    importlib.import_module("cases.common")
    # PyTorch gives cuBLAS a workspace for each stream, so users have no need to set this.
    del os.environ["CUBLAS_WORKSPACE_CONFIG"]
    # Optimizers import the first of these when they are first made.
    for module in ["torch._dynamo", *JOBS[name].imports]:
        importlib.import_module(module)
    for peer in set(chosen) & set(peers.IMPORTS):
        # A peer that is not installed fails in its own turn, and the others still run.
        with suppress(ImportError):
            importlib.import_module(peers.IMPORTS[peer])
    # A trace that began now would count the wait for a turn as the host's work.
    if "ULMS_TRACE" not in os.environ:
        loads_libraries = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(8, 8)).to(DEVICE)
        loads_libraries(torch.ones(1, 8, 10, 10, device=DEVICE)).sum().backward()
        time_when_idle()
    if JOBS[name].is_made_early:
        make(name)
    # A full collection over all that was imported would take longer than a step.
    gc.freeze()


def main(name: str, steps: str, *extras: str) -> None:
    chosen = [extra for extra in extras if extra != "link"]
    prepare(name, chosen)
    report({"ready": True})
    if not sys.stdin.readline():
        return
    if "link" in extras and not DRY_RUN:
        report({"link": link_speed()})
    plain = measure(name, int(steps), lambda _: None)
    report({"plain": plain})
    for peer in chosen:
        try:
            set_up = partial(peers.SET_UP[peer], native_peak=plain["peak"])
            if JOBS[name].lengths_vary and peer in peers.PIN_BY_SIZE:
                # A rehearsal fills PyTorch's cache of pinned memory.
                measure(name, int(steps), set_up)
            report({peer: measure(name, int(steps), set_up)})
        except Exception:
            report({peer: {"failure": traceback.format_exc(limit=-4)}})


if __name__ == "__main__":
    main(*sys.argv[1:])
