"""Trains GPT-2 medium in float32."""

from collections.abc import Sequence

from jobs.common import DEVICE, Job, on_text, scaled


def gpt2(
    layers: int = 24,
    width: int = 1024,
    vocabulary: int = 50257,
    lengths: Sequence[int] = (1024,),
) -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=scaled(layers), n_embd=width, n_head=width // 64, vocab_size=scaled(vocabulary)
    )
    with DEVICE:
        model = GPT2LMHeadModel(config)
    return on_text(model, 4, lengths)
