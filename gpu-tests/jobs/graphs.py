"""The vision jobs again, with each step replayed from CUDA graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from jobs.common import DRY_RUN, Job, Workload, adamw
from jobs.resnet import resnet
from jobs.vit import vit


@dataclass
class Captured(Workload):
    """As PyTorch's manual has it: one eager step on a side stream, and then one capture."""

    job: Job

    def run(self, steps: int, after_step: Callable[[Tensor], None]) -> None:
        if DRY_RUN:
            return self.job.run(steps, after_step)
        self.job.optimizer = adamw(self.model, capturable=True)
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            after_step(self.job.step(0))
        with torch.cuda.graph(graph):
            loss = self.job.step(1)
        for _ in range(1, steps):
            graph.replay()
            after_step(loss)


def captured(job: Job) -> Captured:
    return Captured(job.model, job)


def compiled(job: Job) -> Job:
    # Kernels that were chosen by their timing would round differently from run to run.
    options = {"triton.cudagraphs": True, "deterministic": True}
    if not DRY_RUN:
        job.model.compile(options=options)
    return job


def resnet_captured() -> Workload:
    return captured(resnet())


def vit_captured() -> Workload:
    return captured(vit())


def resnet_compiled() -> Workload:
    return compiled(resnet())


def vit_compiled() -> Workload:
    return compiled(vit())
