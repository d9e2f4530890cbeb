#!/usr/bin/env python3
"""`fewer_bytes.py ULMS` runs frozen weights and random bytes, with packing and without."""

import os
import sys
from collections.abc import Callable
from statistics import mean, median

from child import GIB, Child, Outcome, python, report

# Enough steps of noise for packing to rest and be tried again.
STEPS = {"lora": 12, "noise": 48}
ROUNDS = {"lora": 1, "noise": 3}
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

    times = [seconds_of(step) for _ in range(STEPS[name] - 1)]
    report({"ms": 1e3 * mean(times[3:]), "last": step().item()})


def main(ulms: str) -> bool:
    command = [os.path.abspath(ulms), "run", "--gpu-memory", BUDGET]
    children = [
        (job, way, Child(python("fewer_bytes.py", "--job", job), command, {"ULMS_PACKING": way}))
        for job, rounds in ROUNDS.items()
        for way in ["never", "auto"] * rounds
    ]
    runs: dict[tuple[str, str], list[Outcome]] = {}
    for job, way, child in children:
        outcome = child.finish(40)
        if outcome.status != 0:
            print(job, way, "FAILED:", outcome.failure())
            return False
        runs.setdefault((job, way), []).append(outcome)
    for (job, way), outcomes in runs.items():
        times = [outcome.result["ms"] for outcome in outcomes]
        evicted, unchanged = (outcomes[0].stats[f"bytes_{it}"] for it in ("out", "saved_unchanged"))
        print(
            f"{job:6}{way:6}{median(times):7.1f} ms a step ({min(times):.1f} to {max(times):.1f});"
            f" in {STEPS[job]} steps {evicted / GIB:.2f} GiB evicted,"
            f" {(evicted - unchanged) / GIB:.2f} written"
        )
    is_same = all(
        outcome.result["last"] == runs[job, "never"][0].result["last"]
        for (job, _), outcomes in runs.items()
        for outcome in outcomes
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
