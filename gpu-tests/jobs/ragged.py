"""Trains a small Llama in mixed precision, on another sequence length in each step.

Its kernels are short, and its tensors are not where they were a step before.
"""

from dataclasses import replace

import torch

from jobs.common import Job, on_text
from jobs.models import causal_model


def ragged() -> Job:
    model = causal_model(
        "llama",
        torch.float32,
        layers=24,
        width=512,
        vocabulary=16000,
        intermediate_size=1408,
        num_attention_heads=8,
        use_cache=False,
    )
    job = on_text(model, 16, [448, 512, 368, 480, 416, 496, 384], fused=True)
    return replace(job, mixed_precision=True)
