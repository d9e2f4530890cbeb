"""A model that trains on batches of the sizes that it is told."""

import os
import time
from typing import Any

import torch
from torch import nn

from child import answer_calls


class Training:
    def __init__(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.autograd.set_multithreading_enabled(False)
        torch.manual_seed(0)
        layers = [layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.GELU())]
        self.model = nn.Sequential(*layers).cuda()

    def loss(self, rows: int) -> float:
        self.model.zero_grad()
        loss = self.model(torch.randn(rows, 1024, device="cuda")).square().mean()
        loss.backward()
        return float(loss.item())

    def seconds(self, rows: int, steps: int) -> list[float]:
        """Cores differ by more than ulms may cost, so every process is timed on the same one."""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})
        times = []
        for _ in range(steps):
            began = time.perf_counter()
            self.loss(rows)
            times.append(time.perf_counter() - began)
        os.sched_setaffinity(0, cores)
        return times


def serve() -> dict[str, Any]:
    return answer_calls(Training())
