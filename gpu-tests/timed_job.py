"""The benchmark's child: `timed_job.py JOB STEPS MODE...`. It leaves CUDA alone until released."""

import importlib
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import mean
from typing import Any

import torch

import jobs
from child import WARM_UP_STEPS, report
from jobs import DEVICE, DRY_RUN

# Imported while the child before this one is being timed.
SLOW_IMPORTS = {
    "gpt2": "transformers.models.gpt2.modeling_gpt2",
    "bert": "transformers.models.bert.modeling_bert",
    **dict.fromkeys(["llama", "lora", "decode"], "transformers.models.llama.modeling_llama"),
    **dict.fromkeys(["resnet", "vit"], "torchvision.models"),
}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if not DRY_RUN:
        torch.cuda.synchronize()
    return time.perf_counter() - start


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


def measure(job: jobs.Job, mode: str, steps: int) -> dict[str, Any]:
    around_forward: Any = nullcontext
    if mode == "save_on_cpu":
        around_forward = partial(torch.autograd.graph.save_on_cpu, pin_memory=not DRY_RUN)
    if mode == "checkpointing":
        job.use_checkpointing()
    if not DRY_RUN:
        torch.cuda.reset_peak_memory_stats()
    times = [1e3 * seconds_of(partial(job.step, n, around_forward)) for n in range(steps)]
    peak = 1 << 30 if DRY_RUN else torch.cuda.max_memory_allocated()
    return {"ms": mean(times[WARM_UP_STEPS:]), "steps": times, "peak": peak}


def main(name: str, steps: str, *modes: str) -> None:
    # Optimizers import the second when they are first made.
    for module in (SLOW_IMPORTS.get(name, "torch"), "torch._dynamo"):
        importlib.import_module(module)
    if not sys.stdin.readline():
        return
    report({"start_seconds": seconds_of(lambda: torch.ones(1, device=DEVICE))})
    torch.manual_seed(0)
    if "link" in modes and not DRY_RUN:
        report({"link": link_speed()})
    job = getattr(jobs, name)()
    for mode in modes:
        if mode == "plain" or (mode != "link" and job.optimizer):
            report({mode: measure(job, mode, int(steps))})


if __name__ == "__main__":
    main(*sys.argv[1:])
