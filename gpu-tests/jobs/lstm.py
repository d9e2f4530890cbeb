"""Trains six LSTM layers, each of which is one call to cuDNN."""

import torch
from torch import Tensor, nn

from jobs.common import DEVICE, Job, adamw, scaled


def lstm() -> Job:
    width = scaled(1024)
    layers = nn.ModuleList(nn.LSTM(width, width, device=DEVICE) for _ in range(6))
    sequence = torch.randn(scaled(256), scaled(192), width, device=DEVICE)

    def forward(_: int) -> Tensor:
        x = sequence
        for layer in layers:
            x = layer(x)[0]
        return (x - sequence).square().mean()

    return Job(layers, forward, adamw(layers), list(layers))
