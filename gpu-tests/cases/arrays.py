"""CuPy and JAX, which tell the pager nothing of their arrays' lifetimes."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy


def digest(arrays: Iterable[Any]) -> dict[str, str]:
    hashed = hashlib.sha256()
    for array in arrays:
        assert numpy.isfinite(array).all()
        hashed.update(array.tobytes())
    return {"digest": hashed.hexdigest()}


def cupy_arrays() -> dict[str, str]:
    import cupy

    random = cupy.random.RandomState(0)
    large = [random.rand(2048, 4096, dtype=cupy.float32) for _ in range(32)]
    small = [random.rand(256, dtype=cupy.float32) for _ in range(2000)]
    # Broadcasting makes matmul build tables of pointers.
    left = random.rand(64, 1, 128, 128, dtype=cupy.float32)
    right = random.rand(1, 8, 128, 128, dtype=cupy.float32)
    operations = [
        lambda: large[0] @ large[1].T,
        lambda: abs(cupy.fft.fft2(large[2])),
        lambda: cupy.concatenate(small),
        lambda: cupy.concatenate([array[0, :256] for array in large] * 8),
        lambda: cupy.matmul(left, right),
    ]
    results = []
    for operation in operations * 3:
        for array in large:
            array += 1
        results.append(operation())
        results[-1] = results[-1].sum(-1).get()
    return digest([*results, *(array.sum(-1).get() for array in large)])


def jax_arrays() -> dict[str, str]:
    import jax
    import jax.numpy as jnp

    def loss(weight: Any, x: Any) -> Any:
        return jnp.mean((jnp.tanh(x @ weight) @ weight - x) ** 2)

    @jax.jit
    def step(weight: Any, x: Any) -> Any:
        return weight - 0.1 * jax.grad(loss)(weight, x)

    def normal(seed: int, *shape: int) -> Any:
        return jax.random.normal(jax.random.key(seed), shape)

    assert jax.default_backend() == "gpu"
    batches = [normal(seed, 4096, 2048) for seed in range(40)]
    weight, systems = normal(40, 2048, 2048) / 45, normal(41, 1024, 32, 32) + 16 * jnp.eye(32)
    results = []
    for _ in range(3):
        for batch in batches:
            weight = step(weight, batch)
        results += [weight, jnp.linalg.solve(systems, systems.mT)]
    return digest(map(numpy.asarray, results))
