"""Programs that go by the memory that they are told of, or that keep what they free."""

import tempfile
import time
from statistics import median
from typing import Any

MIB = 1 << 20
Result = dict[str, Any]


def torch_cache() -> Result:
    import torch

    joined = torch.ones(25 * MIB, device="cuda")
    for _ in range(60):
        joined = torch.cat([joined, torch.ones(MIB, device="cuda")])
    return {"is_right": bool(joined.min() == 1 == joined.max())}


def cupy_cache() -> Result:
    import cupy

    joined = cupy.ones(25 * MIB, "f")
    for _ in range(60):
        joined = cupy.concatenate([joined, cupy.ones(MIB, "f")])
    return {"is_right": bool(joined.min() == 1 == joined.max())}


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


def rare_batch() -> Result:
    """The median step before the first long batch, and after each."""
    import torch
    from torch import nn

    torch.backends.cuda.matmul.allow_tf32 = True
    layers = [layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    model = nn.Sequential(*layers).cuda()

    def step(rows: int) -> float:
        began = time.perf_counter()
        model.zero_grad()
        loss = model(torch.randn(rows, 1024, device="cuda")).square().mean()
        loss.backward()
        loss.item()
        return time.perf_counter() - began

    medians = []
    for _ in range(4):
        medians.append(median(step(4096) for _ in range(49)))
        step(32768)
    milliseconds = [round(1e3 * seconds, 2) for seconds in medians]
    return {"is_right": max(medians) <= 1.02 * medians[0], "milliseconds": milliseconds}
