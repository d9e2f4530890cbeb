"""Trains all of Qwen2.5 0.5B on a small batch, so that most of its memory is optimizer state."""

from dataclasses import replace

import torch

from jobs.common import Job, on_text
from jobs.models import causal_model


def finetune() -> Job:
    model = causal_model(
        "qwen2",
        torch.float32,
        layers=24,
        width=896,
        vocabulary=151936,
        intermediate_size=4864,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    job = on_text(model, 2, [384], fused=True)
    return replace(job, mixed_precision=True, clips_gradients=True)
