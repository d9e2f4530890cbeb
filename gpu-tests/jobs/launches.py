"""Bound by launching: 10,000 kernels a step, each on a few bytes."""

import torch
from torch import Tensor, nn

from jobs.common import DEVICE, Job


def launches() -> Job:
    counters = [torch.zeros(8, device=DEVICE) for _ in range(100)]

    def forward(_: int) -> Tensor:
        for counter in counters * 100:
            counter.add_(1)
        return counters[0].sum()

    return Job(nn.Identity(), forward, None)
