"""The first card's own count of its memory, from NVML, which ulms does not interpose."""

import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class Card:
    def __init__(self) -> None:
        self.nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self.handle = ctypes.c_void_p()
        self.call("nvmlInit_v2")
        self.call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.byref(self.handle))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.nvml, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")

    def memory(self) -> tuple[int, int]:
        """Total and used bytes."""
        total_free_used = (ctypes.c_ulonglong * 3)()
        self.call("nvmlDeviceGetMemoryInfo", self.handle, total_free_used)
        return total_free_used[0], total_free_used[2]

    def peak_during(self, work: Callable[[], Result]) -> tuple[Result, int]:
        """Runs `work`, and gives the most that used memory rose meanwhile."""
        samples, done = [self.memory()[1]], threading.Event()

        def sample() -> None:
            while not done.wait(0.002):
                samples.append(self.memory()[1])

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            result = work()
        finally:
            done.set()
            sampler.join()
        return result, max(samples) - samples[0]
