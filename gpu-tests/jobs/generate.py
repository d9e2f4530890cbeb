"""Generates tokens for one prompt. Each token reads all the weights, in short kernels."""

from jobs.common import Job, on_prompts
from jobs.models import qwen3_model


def generate() -> Job:
    return on_prompts(qwen3_model(), batch=1, length=256, new_tokens=8)
