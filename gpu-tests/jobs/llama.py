"""Trains a Llama in bfloat16, on long sequences."""

from jobs.common import Job, on_text
from jobs.models import llama_model


def llama(length: int = 2048, **shape: int) -> Job:
    return on_text(llama_model(**shape), 8, [length], fused=True)
