#!/usr/bin/env python3
"""`fewer_bytes.py ULMS` runs frozen weights and random bytes, with packing and without."""

import os
import sys
from collections.abc import Callable
from statistics import median

from child import GIB, Child, python, report

STEPS = 12
# Each job holds 32 tensors of 64 MiB, which is twice the budget.
TENSORS, WIDTH, BUDGET = 32, 4096, "1GiB"


def run_job(name: str) -> None:
    import torch

    import jobs
    from timed_job import seconds_of

    sys.stdin.readline()
    torch.manual_seed(0)
    step: Callable[[], torch.Tensor]
    if name == "lora":
        frozen = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(TENSORS)]
        model = torch.nn.Sequential(*(jobs.LowRank(one.requires_grad_(False)) for one in frozen))
        x = torch.randn(64, WIDTH, device="cuda")
        trained = [one for one in model.parameters() if one.requires_grad]
        job = jobs.Job(model, lambda _: (model(x) - x).square().mean(), torch.optim.SGD(trained))

        def step() -> torch.Tensor:
            return job.step(0)
    else:
        shape = (4 * WIDTH * WIDTH,)
        noise = [
            torch.randint(256, shape, device="cuda", dtype=torch.uint8) for _ in range(TENSORS)
        ]

        def step() -> torch.Tensor:
            return torch.stack([one.add_(1)[-1] for one in noise]).sum()

    times = [seconds_of(step) for _ in range(STEPS - 1)]
    report({"ms": 1e3 * median(times[3:]), "last": step().item()})


def main(ulms: str) -> bool:
    command = [os.path.abspath(ulms), "run", "--gpu-memory", BUDGET]
    children = {
        (job, packing): Child(
            python("fewer_bytes.py", "--job", job), command, {"ULMS_PACKING": packing}
        )
        for job in ("lora", "noise")
        for packing in ("never", "auto")
    }
    results = {}
    for (job, packing), child in children.items():
        outcome = child.finish(30)
        if outcome.status != 0:
            print(job, packing, "FAILED:", outcome.failure())
            continue
        results[job, packing] = outcome.result["last"]
        evicted, unchanged = outcome.stats["bytes_out"], outcome.stats["bytes_saved_unchanged"]
        print(
            f"{job:6}{packing:6}{outcome.result['ms']:7.1f} ms a step; in {STEPS} steps"
            f" {evicted / GIB:.2f} GiB evicted, {(evicted - unchanged) / GIB:.2f} written"
        )
    is_same = len(results) == len(children) and all(
        last == results[job, "never"] for (job, _), last in results.items()
    )
    print("the results are identical" if is_same else "FAILED: the results differ")
    return is_same


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--job", name]:
            run_job(name)
        case [path]:
            sys.exit(not main(path))
        case _:
            sys.exit(__doc__)
