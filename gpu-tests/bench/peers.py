"""Other ways to use less GPU memory, each set up as its own documentation advises.

Each function changes a job that has not run yet. It also gets the job's native peak, in bytes.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from jobs.common import DEVICE, DRY_RUN, Job, Workload


def checkpointing(job: Job, native_peak: int) -> None:
    job.use_checkpointing()


def save_on_cpu(job: Workload, native_peak: int) -> None:
    job.around_passes = partial(torch.autograd.graph.save_on_cpu, pin_memory=not DRY_RUN)


def trl(job: Workload, native_peak: int) -> None:
    from accelerate import PartialState
    from trl.models import get_act_offloading_ctx_manager

    # TRL logs through accelerate, which refuses until it has a state.
    PartialState()
    model = job.model
    # TRL spares a language model's head, if it finds it under one of a few names.
    if hasattr(model, "get_output_embeddings") and not hasattr(model, "lm_head"):
        model.output = model.get_output_embeddings()
    manager = get_act_offloading_ctx_manager(model, use_streams=not DRY_RUN, warn_if_no_head=False)
    # TRL's own trainer enters it once for both passes. Leaving it in between would wait for copies.
    job.around_passes = lambda: manager


def fsdp(job: Workload, native_peak: int) -> None:
    backend = "gloo" if DRY_RUN else "cuda:nccl,cpu:gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    # The optimizer runs on the host, so it gets every core.
    torch.set_num_threads(1 if DRY_RUN else len(os.sched_getaffinity(0)))
    job.use_fsdp_offload()


def accelerate(job: Job, native_peak: int) -> None:
    """Streams layers from the host, under the cap that should give 4/5 of the native peak."""
    from accelerate import dispatch_model, infer_auto_device_map

    weights = sum(weight.nbytes for weight in job.model.parameters())
    caps = {"cpu": 2 * weights} if DRY_RUN else {0: weights - native_peak // 5, "cpu": 2 * weights}
    whole = list({type(layer).__name__ for layer in job.layers()})
    places = infer_auto_device_map(job.model, caps, no_split_module_classes=whole)
    # This is where from_pretrained would have loaded them.
    for name, place in places.items():
        if place == "cpu":
            job.model.get_submodule(name).cpu()
    skipped = getattr(job.model, "_skip_keys_device_placement", None)
    dispatch_model(job.model, places, skip_keys=skipped)


def accelerate_models(job: Job, native_peak: int) -> None:
    """Keeps one whole model on the card at a time, as diffusers' model offloading does."""
    from accelerate import cpu_offload_with_hook

    hook: Any = None
    for stage in job.model.stages():
        hook = cpu_offload_with_hook(stage, DEVICE, prev_module_hook=hook)[1]
    job.model.register_forward_hook(lambda *_: hook.offload())


SET_UP: dict[str, Callable[..., None]] = {
    "checkpointing": checkpointing,
    "trl": trl,
    "save_on_cpu": save_on_cpu,
    "accelerate": accelerate,
    "accelerate-models": accelerate_models,
    "fsdp": fsdp,
}
# These pin host memory whenever a tensor has a new size. In a long job that cost soon ends.
PIN_BY_SIZE = ["trl", "save_on_cpu"]
# Loaded before the job's turn on the card.
IMPORTS = {"trl": "trl.models.activation_offloading", "fsdp": "torch.distributed.fsdp"}
