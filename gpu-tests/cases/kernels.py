"""Kernels written in Triton and Numba, whose pointers into their tensors are not plain ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from cases.common import Ballast, Result, digest

BLOCK = tl.constexpr(1024)
LENGTH = 3 << 20
GRID = (LENGTH // 1024,)


@dataclass
class Pointer:
    """Triton takes anything with these two members for a tensor."""

    address: int
    dtype: torch.dtype = torch.float32

    def data_ptr(self) -> int:
        return self.address


@triton.jit
def add(to: tl.tensor, source: tl.tensor) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(to + at, tl.load(to + at) / 2 + tl.load(source + at))


@triton.jit
def add_shifted(to: tl.tensor, source: tl.tensor, shift: tl.constexpr) -> None:
    add(to + shift, source + shift)


@triton.jit
def add_at_offsets(base: tl.tensor, to: tl.tensor, source: tl.tensor) -> None:
    add(base + to, base + source)


@triton.jit
def add_by_table(base: tl.tensor, table: tl.tensor) -> None:
    add(base + tl.load(table), base + tl.load(table + 1))


@triton.jit
def add_constant(to: tl.tensor, address: tl.constexpr) -> None:
    add(to, tl.full((), address, tl.int64).to(tl.pointer_type(tl.float32)))


def among_neighbours(launch: Callable[[Tensor, Tensor, Tensor], object]) -> Result:
    """The tensors lie directly beside each other, in a segment that PyTorch has cached."""
    torch.empty(13 * LENGTH, device="cuda")
    tensors = [torch.rand(LENGTH, device="cuda") for _ in range(13)]
    ballast = Ballast()
    for number in range(5):
        ballast.churn()
        launch(tensors[0], tensors[2 + number], tensors[11 - number % 2])
    return digest([*tensors, *ballast.sums()])


def shifted_by(elements: int) -> Result:
    def launch(_: Tensor, *pair: Tensor) -> None:
        pointers = (Pointer(tensor.data_ptr() - 4 * elements) for tensor in pair)
        add_shifted[GRID](*pointers, elements)

    return among_neighbours(launch)


def one_based() -> Result:
    return shifted_by(2049)


def at_the_end() -> Result:
    return shifted_by(-LENGTH)


def distances(base: Tensor, *others: Tensor) -> list[int]:
    return [(other.data_ptr() - base.data_ptr()) // 4 for other in others]


def offsets() -> Result:
    return among_neighbours(lambda *all: add_at_offsets[GRID](all[0], *distances(*all)))


def offset_table() -> Result:
    """As a multi-tensor optimiser has it; the table passes through a kernel on its way."""

    def launch(*all: Tensor) -> None:
        add_by_table[GRID](all[0], torch.tensor(distances(*all), device="cuda") + 0)

    return among_neighbours(launch)


def constant() -> Result:
    return among_neighbours(lambda _, to, source: add_constant[GRID](to, source.data_ptr()))


def numba_capture() -> Result:
    # Some releases of numba-cuda use names that NumPy has since removed.
    for old, new in {"row_stack": "vstack", "trapz": "trapezoid", "in1d": "isin"}.items():
        if not hasattr(numpy, old):
            setattr(numpy, old, lambda *given, new=new: getattr(numpy, new)(*given))
    from numba import cuda

    captured = cuda.to_device(numpy.arange(LENGTH, dtype="f4"))

    @cuda.jit
    def exchange(array: Any) -> None:
        at = cuda.grid(1)
        array[at], captured[at] = captured[at] + 1, array[at]

    return among_neighbours(lambda _, to, __: exchange[LENGTH // 256, 256](to))
