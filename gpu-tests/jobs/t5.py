"""Trains T5-base in mixed precision. The lengths of sources and targets change in each step."""

from torch import Tensor

from jobs.common import DEVICE, Job, adamw, random_tokens, scaled

LENGTHS = [(400, 96), (512, 128), (288, 120), (456, 72), (336, 104), (496, 88), (368, 128)]


def t5() -> Job:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        num_layers=scaled(12),
        d_model=768,
        d_ff=3072,
        num_heads=12,
        vocab_size=scaled(32128),
        decoder_start_token_id=0,
        use_cache=False,
    )
    with DEVICE:
        model = T5ForConditionalGeneration(config)
    pairs = [[random_tokens(model, 16, length) for length in pair] for pair in LENGTHS]

    def forward(number: int) -> Tensor:
        source, target = pairs[number % len(pairs)]
        return model(input_ids=source, labels=target).loss

    return Job(model.train(), forward, adamw(model), mixed_precision=True)
