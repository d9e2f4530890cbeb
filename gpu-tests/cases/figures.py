"""Programs that go by the memory that they are told of, or that keep what they free."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

MIB = 1 << 20
Result = dict[str, Any]


def growing(
    ones: Callable[[int], Any], join: Callable[[list[Any]], Any], free: Callable[[], int]
) -> Result:
    """Times an array of floats that grows, on a card with at most 1 GiB free."""

    def grow(count: int) -> bool:
        joined = ones(25 * MIB)
        for _ in range(count):
            joined = join([joined, ones(MIB)])
        return bool(joined.min() == 1 == joined.max())

    # The kernels are loaded while there is room, and the arrays then in the cache take 208 MiB.
    grow(1)
    ballast = ones(max(0, free() - 816 * MIB) // 4)
    began = time.perf_counter()
    is_right = all(grow(60) for _ in range(5))
    return {"is_right": is_right, "seconds": time.perf_counter() - began, "ballast": len(ballast)}


def torch_cache() -> Result:
    import torch

    ones = partial(torch.ones, device="cuda")
    return growing(ones, torch.cat, lambda: torch.cuda.mem_get_info()[0])


def cupy_cache() -> Result:
    import cupy

    ones = partial(cupy.ones, dtype="f")
    return growing(ones, cupy.concatenate, lambda: cupy.cuda.runtime.memGetInfo()[0])


def server() -> Result:
    import torch

    free, total = torch.cuda.mem_get_info()
    starts = free >= 0.9 * total
    weights = torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
    used = total - torch.cuda.mem_get_info()[0]
    cache = torch.ones(int(0.9 * total) - used, dtype=torch.uint8, device="cuda")
    return {"is_right": starts and cache.numel() > weights.numel()}


def jax_limit() -> Result:
    import jax

    total = float(jax.numpy.ones(MIB).sum())
    return {"is_right": total == MIB and jax.devices()[0].memory_stats()["bytes_limit"] > 0}


def device_map() -> Result:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 4}
    with tempfile.TemporaryDirectory() as folder:
        config = LlamaConfig(num_hidden_layers=16, vocab_size=8192, **shape)
        LlamaForCausalLM(config).save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(folder, device_map="auto")
    logits = model(torch.arange(16, device="cuda")[None]).logits
    is_placed = all(parameter.is_cuda for parameter in model.parameters())
    return {"is_right": is_placed and bool(logits.isfinite().all())}
