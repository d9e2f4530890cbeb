"""About 1.5 GiB in tensors of 16 and 64 MiB. It needs nothing but PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from jobs.common import DEVICE, Job, adamw, scaled


def perceptron(wrap: Callable[[Any], Any] = lambda model: model, rows: int = 8192) -> Job:
    width = scaled(2048)
    blocks = [nn.Sequential(nn.Linear(width, width, device=DEVICE), nn.GELU()) for _ in range(8)]
    model = wrap(nn.Sequential(*blocks))
    x = torch.randn(scaled(rows), width, device=DEVICE)
    return Job(model, lambda _: (model(x) - x).square().mean(), adamw(model), blocks)
