"""What the PyTorch cases share. Importing this makes PyTorch deterministic."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jobs import DEVICE, Job, scaled

Result = dict[str, Any]

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
# Filling each new tensor would hide a pager that mistakes which blocks are dead.
torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
torch.manual_seed(0)


def digest(tensors: Iterable[Tensor]) -> Result:
    hashed = hashlib.sha256()
    for tensor in tensors:
        host = tensor.detach().cpu()
        assert host.isfinite().all(), "a result that is not finite would match too easily"
        hashed.update(host.contiguous().view(-1).view(torch.uint8).numpy().data)
    return {"digest": hashed.hexdigest(), "reserved": torch.cuda.max_memory_reserved()}


def trained(job: Job, steps: int = 4, **options: Any) -> Result:
    losses = [job.step(number, **options) for number in range(steps)]
    return digest([*losses, *job.model.state_dict().values()])


class Ballast:
    """1.25 GiB of tensors. Touching them all pushes everything else off the device."""

    def __init__(self) -> None:
        self.tensors = [torch.rand(scaled(8 << 20), device=DEVICE) for _ in range(40)]

    def churn(self) -> None:
        for tensor in self.tensors:
            tensor.add_(1)

    def sums(self) -> list[Tensor]:
        return [tensor.view(torch.int32).sum() for tensor in self.tensors]
