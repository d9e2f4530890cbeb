"""Whole training jobs, in each of PyTorch's modes."""

import os
from functools import partial
from typing import Any

import torch

import jobs
from cases.common import Result, trained
from jobs import DEVICE


def gpt2() -> Result:
    return trained(jobs.gpt2(layers=6, width=512, vocabulary=8192))


def llama() -> Result:
    return trained(jobs.llama(length=1024, layers=6, width=512, vocabulary=4096))


def resnet() -> Result:
    return trained(jobs.resnet(batch=16))


def perceptron() -> Result:
    return trained(jobs.perceptron())


def compiled() -> Result:
    return trained(jobs.perceptron(torch.compile))


def reduce_overhead() -> Result:
    job = jobs.perceptron(partial(torch.compile, mode="reduce-overhead"))
    return trained(job, steps=6)


def autocast() -> Result:
    job = jobs.perceptron(rows=16384)
    return trained(job, around_forward=partial(torch.autocast, DEVICE.type, torch.bfloat16))


def checkpointing() -> Result:
    job = jobs.perceptron(rows=12288)
    job.use_checkpointing()
    return trained(job)


def cudnn_benchmark() -> Result:
    """Timing chooses the algorithms, so two runs agree only closely."""
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    job = jobs.resnet(batch=16)
    return {"values": [job.step(number).item() for number in range(3)]}


def profiler() -> Result:
    job = jobs.perceptron()
    # Memory events come from the allocator's reports, which ulms intercepts and must pass on.
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        result = trained(job, steps=2)
    # The raw events: which operation the profiler credits each one to depends on timing.
    recorder: Any = profile.profiler
    kind = "CPU" if jobs.DRY_RUN else "CUDA"
    events = [event for event in recorder.kineto_results.events() if event.name() == "[memory]"]
    allocated = sum(max(0, event.nbytes()) for event in events if event.device_type().name == kind)
    assert allocated, "the profiler saw no allocation"
    return {**result, "values": [allocated]}


def out_of_memory() -> Result:
    if "ULMS_HOST_MEMORY" in os.environ and not jobs.DRY_RUN:
        try:
            jobs.perceptron(rows=65536).step(0)
        except torch.OutOfMemoryError:
            torch.manual_seed(0)
        else:
            raise AssertionError("a batch far beyond the host limit was accepted")
    return perceptron()
