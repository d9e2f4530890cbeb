"""What a job is, and the training loops that several of them share."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

# A dry run tries the scripts themselves on the CPU, with tiny inputs.
DRY_RUN = "GPU_TESTS_DRY_RUN" in os.environ
DEVICE = torch.device("cpu" if DRY_RUN else "cuda")

Context = Callable[[], AbstractContextManager[Any]]


def scaled(size: int) -> int:
    return max(2, size // 64) if DRY_RUN else size


def adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, **options)


@dataclass
class Workload:
    """A model and the loop that drives it."""

    model: Any
    # Surrounds the forward and backward passes together.
    around_passes: Context = field(default=nullcontext, kw_only=True)

    def run(self, steps: int, after_step: Callable[[Tensor], None]) -> None:
        """Gives each step's loss or output to `after_step`."""
        raise NotImplementedError

    def peak_bytes(self) -> int:
        """Of its tensors, since the first step."""
        return int(torch.cuda.max_memory_allocated())

    def use_fsdp_offload(self) -> None:
        """Keeps weights, gradients and optimizer state on the host. It needs a process group."""
        raise NotImplementedError


@dataclass
class Job(Workload):
    """A loop written by hand. It trains if it has an optimizer."""

    forward: Callable[[int], Tensor]  # From the step's number to its loss or output.
    optimizer: torch.optim.Optimizer | None
    blocks: Sequence[nn.Module] = ()  # The repeated layers, unless the model names them itself.
    mixed_precision: bool = False
    clips_gradients: bool = False

    def step(self, number: int, around_forward: Context = nullcontext) -> Tensor:
        if self.mixed_precision:
            around_forward = partial(torch.autocast, DEVICE.type, torch.bfloat16)
        with self.around_passes():
            with around_forward():
                loss = self.forward(number)
            if not self.optimizer:
                return loss.detach()
            loss.backward()
        if self.clips_gradients:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def run(self, steps: int, after_step: Callable[[Tensor], None]) -> None:
        for number in range(steps):
            after_step(self.step(number))

    def layers(self) -> Sequence[nn.Module]:
        return self.blocks or [
            module
            for module in self.model.modules()
            if type(module).__name__ in self.model._no_split_modules
        ]

    def use_checkpointing(self) -> None:
        for block in self.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if not self.blocks:
            self.model.config.use_cache = False
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def use_fsdp_offload(self) -> None:
        from torch.distributed import fsdp

        offload = fsdp.CPUOffloadPolicy(pin_memory=not DRY_RUN)
        types = (torch.bfloat16, torch.float32) if self.mixed_precision else ()
        precision = fsdp.MixedPrecisionPolicy(*types)
        for module in [*self.layers(), self.model]:
            fsdp.fully_shard(module, offload_policy=offload, mp_policy=precision)
        # The update now runs on the host, where the fused kind is much the fastest.
        self.optimizer = adamw(self.model, fused=True)


def random_tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (scaled(batch), scaled(length)), device=DEVICE)


def on_text(model: Any, batch: int, lengths: Sequence[int], **options: Any) -> Job:
    texts = [random_tokens(model, batch, length) for length in lengths]

    def forward(number: int) -> Tensor:
        text = texts[number % len(texts)]
        return model(input_ids=text, labels=text).loss

    return Job(model.train(), forward, adamw(model, **options))


def on_images(model: nn.Module, batch: int, blocks: Sequence[nn.Module]) -> Job:
    images = torch.randn(scaled(batch), 3, 224, 224, device=DEVICE)
    labels = torch.randint(1000, (len(images),), device=DEVICE)
    return Job(model, lambda _: cross_entropy(model(images), labels), adamw(model), blocks)


def on_prompts(model: Any, batch: int, length: int, new_tokens: int) -> Job:
    prompts = random_tokens(model, batch, length)

    def forward(_: int) -> Tensor:
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        # Random weights tend to repeat one token, so the tokens alone would match too easily.
        sums = torch.stack(output.logits, 1).sum(-1)
        return torch.cat([output.sequences[:, -new_tokens:], sums])

    return Job(model.eval(), forward, None)
