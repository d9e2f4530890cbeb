"""`frameworks.py CASE LIBRARY` acts as a framework, through a copy of libraries/framework.c."""

import ctypes
import sys
import types
from typing import Any

MIB = 1 << 20


def enter_device(device: int) -> None:
    driver, context = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL), ctypes.c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    assert driver.cuCtxSetCurrent(context) == 0


def call(name: str, argument: int) -> int:
    function = getattr(LIBRARY, name)
    function.argtypes, function.restype = [ctypes.c_uint64], ctypes.c_uint64
    return function(argument)


def figures_in(module: str, function: str) -> list[int]:
    """Free and total MiB, as that function is told them."""
    scope: dict[str, Any] = {"__name__": module, "ask": lambda which: call("figure", which) // MIB}
    exec(f"def {function}(): return [ask(0), ask(1)]", scope)
    return scope[function]()


def placement() -> None:
    for device in (0, 1):
        enter_device(device)
        print(*figures_in("accelerate.utils.modeling", "get_max_memory"), end=", ")
    print(figures_in("transformers.modeling_utils", "caching_allocator_warmup")[1], end=", ")
    print(*figures_in("server", "get_max_memory"))


def preallocation() -> None:
    assert call("warm_up_pool", 96 * MIB) & 0xFF == 0


class Pool:
    def __init__(self) -> None:
        self.freed: list[int] = []

    def malloc(self, size: int) -> int:
        address = call("allocate", size)
        assert address
        return address

    def free_all_blocks(self) -> None:
        while self.freed:
            assert call("release", self.freed.pop()) & 0xFF == 0


def growing() -> None:
    pool, module = Pool(), types.ModuleType("cupy.cuda.memory")
    vars(module)["get_allocator"] = lambda: pool.malloc
    sys.modules[module.__name__] = module
    last = pool.malloc(4 * MIB)
    for eighths in range(33, 57):
        new = pool.malloc(eighths * MIB // 8)
        pool.freed.append(last)
        last = new


def growing_with_no_pool() -> None:
    for _ in range(24):
        assert call("allocate", 4 * MIB)


if __name__ == "__main__":
    enter_device(0)
    LIBRARY = ctypes.CDLL(sys.argv[2])
    globals()[sys.argv[1]]()
