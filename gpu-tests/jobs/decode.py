"""Reads a large batch of prompts, and generates two tokens for each."""

from jobs.common import Job, on_prompts
from jobs.models import llama_model


def decode() -> Job:
    return on_prompts(llama_model(), batch=32, length=512, new_tokens=2)
