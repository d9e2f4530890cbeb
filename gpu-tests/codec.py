#!/usr/bin/env python3
"""`codec.py` checks the packing kernels' round trips, and prints their speeds. It needs CuPy."""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

import cupy
import numpy

PTX = Path(__file__).parents[1] / "ffi/preload/src/paged/packing/kernels.ptx"
MIB = 1 << 20
THREADS, THREAD_BLOCK_BYTES, COUNTER_BYTES = 128, 16 << 10, 128
ALL_SECTORS = (1 << 64) - 1
# The mailbox, as 32-bit words.
WITHDRAWN, ENTERED, DONE, PACKED_BYTES, MAILBOX_WORDS = 0, 1, 2, 3, 16
# In GB/s of plain bytes, each way, on 64 MiB of bfloat16 weights.
TARGET = 1200
# A page's MiB, and the streams that run at once.
SHAPES = [(64, 1), (16, 1), (16, 4), (2, 4)]
# Ten times an H100's cache, so that every launch reads from memory.
TIMED_BYTES = 512 * MIB
SAMPLE_BYTES, UNTOUCHED = 16 * MIB, 0xA5
KEY = numpy.random.default_rng(0).integers(256, size=2 * MIB, dtype="u1")


def samples() -> dict[str, numpy.ndarray]:
    random = numpy.random.default_rng(1)
    normal = random.standard_normal(SAMPLE_BYTES // 2, dtype="f4")
    noise = random.integers(1 << 32, size=SAMPLE_BYTES // 4, dtype="u4")
    weights = 0.02 * normal

    def bfloat16(floats: numpy.ndarray) -> numpy.ndarray:
        return (floats.view("u4") >> 16).astype("u2")

    arrays = {
        "bfloat16": bfloat16(weights),
        "float32": weights,
        "float32 after ReLU": numpy.maximum(normal, 0),
        "float16": weights.astype("f2"),
        "bfloat16 after dropout": bfloat16(normal * (noise.view("u2") % 10 > 0)),
        "indices": (noise % 12544).astype("u8"),
        "zeros": numpy.zeros_like(noise),
        "random bytes": noise,
    }
    return {name: array.view("u1")[:SAMPLE_BYTES] for name, array in arrays.items()}


def patchwork(sources: list[numpy.ndarray], size: int) -> numpy.ndarray:
    """Pieces that meet at any byte, some with bits forced, words cleared or outliers."""
    random = numpy.random.default_rng(size)
    page, at = numpy.empty(size, "u1"), 0
    while at < size:
        count = random.integers(1, 8192)
        start = 4 * random.integers(SAMPLE_BYTES // 8)
        words = sources[random.integers(len(sources))][start : start + 4 * count].view("u4").copy()
        chosen = random.random(count) < random.choice([0, 0.01, 0.05, 0.5, 0.99, 1])
        mask = random.choice(numpy.array([0, 1 << 31, 0xFFFF, 0x7F807F80, words[0]], "u4"))
        words[chosen] = words[chosen] & mask if random.integers(3) else words[chosen] | ~mask
        piece = words.view("u1")[: size - at]
        page[at : at + len(piece)] = piece
        at += max(1, len(piece) - random.choice([0, 0, 0, 1, 2, 3]))
    return page


class Page:
    """A page with a staging buffer and a mailbox of its own."""

    def __init__(self, size: int) -> None:
        self.size, self.capacity = size, size // 16 * 15
        self.plain, self.staging = cupy.empty(size, "u1"), cupy.zeros(size, "u1")
        self.staging[self.capacity + COUNTER_BYTES :][: size // 32].set(KEY[: size // 32])
        pinned = cupy.cuda.alloc_pinned_memory(4 * MAILBOX_WORDS)
        self.mailbox = numpy.frombuffer(pinned, "u4", MAILBOX_WORDS)
        self.mailbox[:] = 0

    def launch(self, kernel: cupy.RawKernel, sectors: int = ALL_SECTORS) -> None:
        words = self.plain.data.ptr, self.staging.data.ptr, sectors, self.mailbox.ctypes.data
        kernel((self.size // THREAD_BLOCK_BYTES,), (THREADS,), tuple(map(numpy.uint64, words)))

    def run(self, kernel: cupy.RawKernel, sectors: int, is_withdrawn: bool = False) -> list[int]:
        """Gives the packed size and the fingerprint."""
        self.mailbox[:] = 0
        self.mailbox[WITHDRAWN] = is_withdrawn
        self.launch(kernel, sectors)
        cupy.cuda.Device().synchronize()
        assert self.mailbox[ENTERED] and self.mailbox[DONE] != is_withdrawn
        assert not self.staging[self.capacity :][:COUNTER_BYTES].get().any()
        return self.mailbox[PACKED_BYTES:].tolist()


class Codec:
    def __init__(self, ptx: Path) -> None:
        module = cupy.RawModule(path=str(ptx))
        self.pack, self.unpack = map(module.get_function, ["ulms_pack", "ulms_unpack"])

    def check(self, data: numpy.ndarray, sectors: int = ALL_SECTORS) -> float:
        """Gives the share of the bytes that is left."""
        source, target = Page(len(data)), Page(len(data))
        source.plain.set(data)
        source.run(self.pack, sectors, is_withdrawn=True)
        report = source.run(self.pack, sectors)
        assert source.run(self.pack, sectors) == report
        packed_bytes = report[0]
        if packed_bytes <= source.capacity:
            target.staging.data.copy_from_device(source.staging.data, packed_bytes)
            target.plain.data.memset(UNTOUCHED, target.size)
            target.run(self.unpack, sectors, is_withdrawn=True)
            assert (target.plain.get() == UNTOUCHED).all()
            target.run(self.unpack, sectors)
            expected = data.reshape(64, -1).copy()
            expected[[not sectors >> sector & 1 for sector in range(64)]] = UNTOUCHED
            assert numpy.array_equal(target.plain.get(), expected.ravel())
        changed = data.copy()
        changed[sectors.bit_length() * len(data) // 64 - 1] ^= 1
        source.plain.set(changed)
        assert (source.run(self.pack, sectors)[1:] != report[1:]) == bool(sectors)
        return packed_bytes / len(data)

    def speeds(self, pages: list[Page], streams: int) -> Iterator[float]:
        """Packing's, and then unpacking's if the pages fit."""
        yield speed(self.pack, pages, streams)
        if pages[0].mailbox[PACKED_BYTES] <= pages[0].capacity:
            yield speed(self.unpack, pages, streams)


def filled_pages(sample: numpy.ndarray, size: int) -> list[Page]:
    pages = [Page(size) for _ in range(TIMED_BYTES // size)]
    pages[0].plain.set(numpy.tile(sample, -(-size // len(sample)))[:size])
    for page in pages[1:]:
        page.plain.data.copy_from_device(pages[0].plain.data, size)
    cupy.cuda.Device().synchronize()
    return pages


def speed(kernel: cupy.RawKernel, pages: list[Page], streams: int, rounds: int = 4) -> float:
    """In GB/s, gaps between launches included. Graphs keep Python's own pace out of it."""
    graphs, times = [], []
    for first in range(streams):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for page in pages[first::streams] * rounds:
                page.launch(kernel)
            graphs.append((stream.end_capture(), stream))
    for _ in range(7):
        start = perf_counter()
        for graph, stream in graphs:
            graph.launch(stream)
        cupy.cuda.Device().synchronize()
        times.append(perf_counter() - start)
    return rounds * TIMED_BYTES / median(times) / 1e9


def main() -> None:
    codec, data = Codec(PTX), samples()
    for size in range(2 * MIB, 17 * MIB, 2 * MIB):
        page = patchwork(list(data.values()), size)
        for sectors in ALL_SECTORS, 0x0F00_FFFF_1234_5679, 1 << 63, 0:
            assert codec.check(page, sectors) < 15 / 16
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"GB/s to pack / unpack. The target is {TARGET} each way for 64 MiB of bfloat16.")
    print(f"{'':23} left", *(f"{f'{mib} MiB x {streams}':>13}" for mib, streams in SHAPES))
    for name, sample in data.items():
        speeds = (codec.speeds(filled_pages(sample, mib * MIB), count) for mib, count in SHAPES)
        cells = (" / ".join(f"{one:.0f}" for one in both).rjust(13) for both in speeds)
        print(f"{name:23}{codec.check(sample):.3f}", *cells)
    print("every round trip is exact")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    main()
