"""Trains two flax models with AdamW, each step in one compiled function."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from jobs.common import Workload, scaled

# Many jobs wait for the card at once. Autotuning would pick kernels that round differently.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_deterministic_ops=true"


@dataclass
class Steps(Workload):
    step: Any
    state: Any
    inputs: Any

    def run(self, steps: int, after_step: Callable[[Tensor], None]) -> None:
        import jax

        state = jax.device_put(self.state)
        for _ in range(steps):
            state, loss = jax.block_until_ready(self.step(state, self.inputs))
            after_step(torch.tensor(float(loss)))

    def peak_bytes(self) -> int:
        memory = self.step.memory_analysis()
        return int(memory.temp_size_in_bytes + memory.argument_size_in_bytes)


def denoising(layer: Callable[[Any], Any], layers: int, shape: tuple[int, ...]) -> Steps:
    import flax.linen as nn
    import jax
    import numpy as np
    import optax

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            for _ in range(scaled(layers)):
                x = layer(x)
            return x

    model, optimizer, random = Model(), optax.adamw(1e-4), np.random.default_rng(0)

    def step(state: Any, x: Any) -> Any:
        weights, moments = state
        loss, gradients = jax.value_and_grad(lambda w: ((model.apply(w, x) - x) ** 2).mean())(
            weights
        )
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    inputs = random.standard_normal(shape, np.float32)
    weights = jax.eval_shape(model.init, jax.random.key(0), inputs)
    state = (
        jax.tree.map(lambda it: (random.random(it.shape, np.float32) - 0.5) / 16, weights),
        jax.tree.map(
            lambda it: np.zeros(it.shape, it.dtype), jax.eval_shape(optimizer.init, weights)
        ),
    )
    compiled = jax.jit(step, donate_argnums=0).lower(state, inputs).compile()
    return Steps(torch.nn.Identity(), compiled, state, jax.device_put(inputs))


@cache
def jax_transformer() -> Workload:
    import flax.linen as nn

    def layer(x: Any) -> Any:
        width = x.shape[-1]
        x += nn.SelfAttention(max(1, width // 64))(nn.LayerNorm()(x))
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))

    return denoising(layer, 8, (scaled(16), scaled(512), scaled(1024)))


@cache
def jax_convolutions() -> Workload:
    import flax.linen as nn

    def layer(x: Any) -> Any:
        width = x.shape[-1]
        inner = nn.silu(nn.Conv(2 * width, (3, 3))(nn.LayerNorm()(x)))
        return x + nn.Conv(width, (1, 1))(inner)

    return denoising(layer, 12, (scaled(64), scaled(48), scaled(48), scaled(192)))
