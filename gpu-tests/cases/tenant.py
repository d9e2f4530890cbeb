"""A job that does as it is told. It uses the driver alone, so it starts quickly."""

import ctypes
import threading
import time
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from child import answer_calls

STACK_SIZE = 0


class Tenant:
    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.context = c_void_p()
        self.blocks: list[tuple[int, int]] = []
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.call("cuCtxSetCurrent", self.context)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def allocate(self, count: int, size: int) -> None:
        """Each block begins with its number."""
        for _ in range(count):
            address = c_uint64()
            self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
            self.call("cuMemsetD32_v2", address, len(self.blocks), c_size_t(1))
            self.blocks.append((address.value, size))

    def release(self) -> None:
        while self.blocks:
            self.call("cuMemFree_v2", c_uint64(self.blocks.pop()[0]))

    def step(self) -> float:
        began = time.perf_counter()
        for address, size in self.blocks:
            self.call("cuMemsetD32_v2", c_uint64(address + 256), 7, c_size_t(size // 4 - 64))
        self.call("cuCtxSynchronize")
        return time.perf_counter() - began

    def best_step(self) -> float:
        return min(self.step() for _ in range(10))

    def keep_busy(self) -> None:
        def work() -> None:
            self.call("cuCtxSetCurrent", self.context)
            while True:
                self.step()

        threading.Thread(target=work, daemon=True).start()

    def grow_stacks(self, size: int) -> None:
        self.call("cuCtxSetLimit", STACK_SIZE, c_size_t(size))

    def is_intact(self) -> bool:
        numbers = [c_uint32() for _ in self.blocks]
        for number, (address, _) in zip(numbers, self.blocks, strict=True):
            self.call("cuMemcpyDtoH_v2", byref(number), c_uint64(address), c_size_t(4))
        return [number.value for number in numbers] == list(range(len(numbers)))


def serve() -> dict[str, Any]:
    return answer_calls(Tenant())
