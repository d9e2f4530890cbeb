"""Jobs with random weights and inputs, at full size for timing and small for checking."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

# A dry run tries the scripts themselves on the CPU, with tiny inputs.
DRY_RUN = "GPU_TESTS_DRY_RUN" in os.environ
DEVICE = torch.device("cpu" if DRY_RUN else "cuda")


def scaled(size: int) -> int:
    return max(2, size // 64) if DRY_RUN else size


@dataclass
class Job:
    model: nn.Module
    forward: Callable[[int], Tensor]  # From the step's number to its loss.
    optimizer: torch.optim.Optimizer | None
    blocks: Sequence[nn.Module] = ()  # What to checkpoint, where the model has no switch for it.

    def step(
        self, number: int, around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Tensor:
        with around_forward():
            loss = self.forward(number)
        if self.optimizer:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def use_checkpointing(self) -> None:
        for block in self.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if not self.blocks:
            model: Any = self.model
            model.config.use_cache = False
            model.gradient_checkpointing_enable({"use_reentrant": False})


def adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, **options)


def on_text(model: Any, batch: int, lengths: Sequence[int], **options: Any) -> Job:
    shapes = [(scaled(batch), scaled(length)) for length in lengths]
    texts = [torch.randint(model.config.vocab_size, shape, device=DEVICE) for shape in shapes]

    def forward(number: int) -> Tensor:
        text = texts[number % len(texts)]
        return model(input_ids=text, labels=text).loss

    return Job(model.train(), forward, adamw(model, **options))


def on_images(model: nn.Module, batch: int, blocks: Sequence[nn.Module]) -> Job:
    images = torch.randn(scaled(batch), 3, 224, 224, device=DEVICE)
    labels = torch.randint(1000, (len(images),), device=DEVICE)
    return Job(model, lambda _: cross_entropy(model(images), labels), adamw(model), blocks)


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


def llama_model(layers: int = 22, width: int = 2048, vocabulary: int = 32000) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_hidden_layers=scaled(layers),
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 512,
        vocab_size=scaled(vocabulary),
    )
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama(length: int = 2048, **shape: int) -> Job:
    return on_text(llama_model(**shape), 8, [length], fused=True)


def decode() -> Job:
    model = llama_model().eval()
    prompts = torch.randint(model.config.vocab_size, (scaled(32), scaled(512)), device=DEVICE)
    generate = partial(model.generate, max_new_tokens=2, min_new_tokens=2, pad_token_id=0)
    return Job(model, lambda _: generate(prompts, do_sample=False).float().mean(), None)


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False).to(frozen.weight)
        self.up = nn.Linear(rank, frozen.out_features, bias=False).to(frozen.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def lora() -> Job:
    model = llama_model().requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)
    return on_text(model, 8, [1024], fused=True)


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


def resnet(batch: int = 128) -> Job:
    from torchvision.models import resnet50

    with DEVICE:
        model = resnet50()
    return on_images(model, batch, [*model.layer1, *model.layer2, *model.layer3, *model.layer4])


def vit() -> Job:
    from torchvision.models import vit_b_16

    with DEVICE:
        model = vit_b_16()
    return on_images(model, 96, list(model.encoder.layers))


def lstm() -> Job:
    width = scaled(1024)
    layers = nn.ModuleList(nn.LSTM(width, width, device=DEVICE) for _ in range(6))
    sequence = torch.randn(scaled(256), scaled(192), width, device=DEVICE)

    def forward(_: int) -> Tensor:
        x = sequence
        for layer in layers:
            x = layer(x)[0]
        return (x - sequence).square().mean()

    return Job(layers, forward, adamw(layers), list(layers))


def launches() -> Job:
    """Bound by launching: 10,000 kernels a step, each on a few bytes."""
    counters = [torch.zeros(8, device=DEVICE) for _ in range(100)]

    def forward(_: int) -> Tensor:
        for counter in counters * 100:
            counter.add_(1)
        return counters[0].sum()

    return Job(nn.Identity(), forward, None)


def perceptron(wrap: Callable[[Any], Any] = lambda model: model, rows: int = 8192) -> Job:
    """About 1.5 GiB in tensors of 16 and 64 MiB. It needs nothing but PyTorch."""
    width = scaled(2048)
    blocks = [nn.Sequential(nn.Linear(width, width, device=DEVICE), nn.GELU()) for _ in range(8)]
    model = wrap(nn.Sequential(*blocks))
    x = torch.randn(scaled(rows), width, device=DEVICE)
    return Job(model, lambda _: (model(x) - x).square().mean(), adamw(model), blocks)
