"""Jobs whose kernels each use a small part of a very large allocation."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jobs.common import DEVICE, DRY_RUN, Job, Workload, scaled

PARTS = 16


def array_library() -> Any:
    return importlib.import_module("numpy" if DRY_RUN else "cupy")


@dataclass
class Filtering(Workload):
    """Works through 4 GiB of rows in CuPy, a sixteenth at a time."""

    is_one_array: bool

    def run(self, steps: int, after_step: Callable[[Tensor], None]) -> None:
        xp = array_library()
        rows, width = scaled(65536), scaled(1024)
        if self.is_one_array:
            parts = xp.split(xp.empty((PARTS * rows, width), xp.float32), PARTS)
        else:
            parts = [xp.empty((rows, width), xp.float32) for _ in range(PARTS)]
        wave = xp.sin(xp.arange(rows * width, dtype=xp.float32)).reshape(rows, width)
        for number, part in enumerate(parts):
            xp.multiply(wave, 1 + number, out=part)
        weights = wave[:width] / width
        del wave
        for _ in range(steps):
            total = 0.0
            for part in parts:
                part[:] = xp.tanh(part @ weights) + part / 2
                total += float(part.sum(axis=1).sum())
            after_step(torch.tensor(total))

    def peak_bytes(self) -> int:
        return int(array_library().get_default_memory_pool().total_bytes())


def arrays() -> Workload:
    return Filtering(nn.Identity(), is_one_array=False)


def slices() -> Workload:
    return Filtering(nn.Identity(), is_one_array=True)


def tables() -> Workload:
    """Trains two embedding tables of 768 MiB, of which a step touches 2 MiB."""
    rows, width = scaled(3 << 19), 128
    model = nn.ModuleList(nn.Embedding(rows, width, sparse=True, device=DEVICE) for _ in range(2))

    def forward(_: int) -> Tensor:
        users, items = (table(torch.randint(rows, (2048,), device=DEVICE)) for table in model)
        return (users * items).sum(1).square().mean()

    return Job(model, forward, torch.optim.SGD(model.parameters(), 1e-2))
