"""Several processes, and the ways in which one ends."""

import os
import signal
import threading
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import jobs
from cases.common import Ballast, Result, digest, trained
from child import report
from jobs import DEVICE, DRY_RUN


def join_group(backend: str) -> None:
    distributed.init_process_group("gloo" if DRY_RUN else backend)
    torch.manual_seed(distributed.get_rank())


def leave_group(result: Result) -> Result:
    rank = distributed.get_rank()
    distributed.destroy_process_group()
    return {f"digest of rank {rank}": result["digest"]}


def nccl_ddp() -> Result:
    join_group("nccl")
    return leave_group(trained(jobs.perceptron(DistributedDataParallel)))


def gloo_ddp() -> Result:
    join_group("gloo")
    return leave_group(trained(jobs.perceptron(DistributedDataParallel), steps=3))


def nccl_fsdp() -> Result:
    from torch.distributed.fsdp import fully_shard

    def shard(model: Any) -> Any:
        for block in model:
            fully_shard(block)
        return fully_shard(model)

    join_group("nccl")
    job = jobs.perceptron(shard)
    losses = [job.step(number) for number in range(4)]
    weights: Any = job.model.parameters()
    return leave_group(digest([*losses, *(weight.full_tensor() for weight in weights)]))


def double_each_time(connection: Any) -> None:
    shared = connection.recv()
    while connection.recv():
        connection.send(shared.mul_(2).sum().item())


def shared_tensor() -> Result:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    peer = context.Process(target=double_each_time, args=(theirs,))
    peer.start()
    theirs.close()
    shared, ballast = torch.rand(4 << 20, device=DEVICE), Ballast()
    ballast.churn()  # So that the tensor is on the host when it is first shared.
    ours.send(shared)
    seen = []
    for _ in range(3):
        ballast.churn()
        shared.add_(1).sum().item()
        ours.send(True)
        seen.append(torch.tensor(ours.recv()))
    ours.send(False)
    peer.join()
    assert peer.exitcode == 0
    return digest([shared, *seen, *ballast.sums()])


def data_loader() -> Result:
    """Workers are forked for each epoch, from a process that is paging."""
    job = jobs.perceptron()
    rows, width = jobs.scaled(8192), jobs.scaled(2048)
    data = TensorDataset(torch.randn(3, rows, width))
    loader = DataLoader(data, num_workers=2, pin_memory=not DRY_RUN, multiprocessing_context="fork")
    losses = []
    for _ in range(2):
        for (batch,) in loader:
            x: Tensor = batch.to(DEVICE, non_blocking=True)
            job.forward = lambda _, x=x: (job.model(x) - x).square().mean()  # type: ignore[misc]
            losses.append(job.step(0))
    return digest([*losses, *job.model.parameters()])


def busy_job() -> jobs.Job:
    job = jobs.perceptron()
    report(trained(job, steps=3))
    job.step(0)
    return job


def exception() -> Result:
    busy_job()
    raise RuntimeError("leaving with copies in flight")


def interrupt() -> Result:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job = busy_job()
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    while True:
        job.step(0)
