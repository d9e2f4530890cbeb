"""Trains SmolLM2 135M in mixed precision. Its Python takes about as long as its kernels."""

from dataclasses import replace

import torch

from jobs.common import Job, on_text
from jobs.models import causal_model


def smollm() -> Job:
    model = causal_model(
        "llama",
        torch.float32,
        layers=30,
        width=576,
        vocabulary=49152,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    job = on_text(model, 16, [512], fused=True)
    return replace(job, mixed_precision=True, clips_gradients=True)
