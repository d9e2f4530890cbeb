"""Trains BERT-large in float32, on another sequence length in each step."""

from jobs.common import DEVICE, Job, on_text, scaled


def bert() -> Job:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        num_hidden_layers=scaled(24),
        hidden_size=1024,
        num_attention_heads=16,
        intermediate_size=4096,
    )
    with DEVICE:
        model = BertForMaskedLM(config)
    return on_text(model, 16, [512, 384, 448, 320, 496, 416])
