"""Times each subcommand on small and large inputs: python benches/command.py target/release/ulms

Needs GNU time, and no GPU. Figures are processor time, user and system.
"""

import gzip
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

MIB = 1 << 20
# Each layer has two blocks and two launches a step: (name, layers, steps, kernels, block unit).
TRACES = [
    ("short", 500, 6, 40, MIB),
    ("long", 500, 120, 40, MIB),
    ("long.gz", 500, 120, 40, MIB),
    ("longest", 500, 1200, 40, MIB),
    ("10k-kernels", 5_000, 6, 10_000, MIB // 64),
    ("100k-kernels", 50_000, 6, 100_000, MIB // 64),
    ("10k-blocks", 5_000, 6, 40, MIB),
    ("100k-blocks", 50_000, 6, 40, MIB),
]
WEIGHT_UNITS = [1, 2, 3, 6]


def records(sizes: list[int], steps: int, kernels: int) -> Iterator[str]:
    """A training job: each layer has weights, and an activation twice their size."""
    yield "ulms-trace 1\n"
    for kernel in range(kernels):
        yield f"name {kernel} _ZN2at6native13kernel_{kernel:06}IfLi4EEEvPT_l\n"
    starts = itertools.accumulate((3 * size + 2 * MIB for size in sizes), initial=0x7F << 40)
    layers = list(enumerate(zip(starts, sizes, strict=False)))
    for _, (start, size) in layers:
        yield f"alloc {start:x} {3 * size}\ntensor {start:x} {size}\n"
    for _ in range(steps):
        for index, (start, size) in layers:
            yield f"tensor {start + size:x} {2 * size}\n"
            yield f"launch {2 * index % kernels} 0 {size // 20} {start:x} {start + size:x}\n"
        for index, (start, size) in reversed(layers):
            yield f"launch {(2 * index + 1) % kernels} 0 {size // 10} {start:x} {start + size:x}\n"
            yield f"drop {start + size:x}\n"


def seconds(*command: str) -> float:
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    _, status, usage = os.wait4(
        os.posix_spawnp(command[0], command, os.environ, file_actions=quiet), 0
    )
    if status:
        sys.exit(f"{' '.join(command[:8])} failed")
    return usage.ru_utime + usage.ru_stime


def show_median(label: str, runs: int, *command: str) -> None:
    median = statistics.median(seconds(*command) for _ in range(runs))
    print(f"{label:34} {median * 1e3:8.1f} ms", flush=True)


def show_with_memory(label: str, *command: str) -> None:
    # A child of this process would count our memory as its own.
    taken = seconds("time", "--format=%M", "--output=memory", *command)
    print(f"{label:34} {taken:8.2f} s {int(Path('memory').read_text()) >> 10:5} MiB", flush=True)


def time_traces(ulms: str) -> None:
    for name, layers, steps, kernels, unit in TRACES:
        sizes = [unit * units for units in random.Random(1).choices(WEIGHT_UNITS, k=layers)]
        text = "".join(records(sizes, steps, kernels)).encode()
        Path("trace").write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
        half_peak = str(3 * sum(sizes) // 2)
        label = f"{name}, {len(text) / 1e6:.1f} MB"
        show_with_memory(f"simulate {label}", ulms, "simulate", "trace", "--gpu-memory", half_peak)
        show_with_memory(f"report   {label}", ulms, "report", "trace", "--perfetto")


def time_the_rest(ulms: str) -> None:
    show_median("true", 101, "true")
    show_median("run true", 101, ulms, "run", "true")
    show_median("run true, 100,000 arguments", 5, ulms, "run", "true", *["a"] * 100_000)
    show_median("path", 21, ulms, "path", "preload")
    show_median("completions", 21, ulms, "completions", "bash")
    show_median("demo", 3, ulms, "demo", "--simulated")
    headers = Path(subprocess.check_output([ulms, "path", "include"], text=True).strip())
    os.environ["LD_LIBRARY_PATH"] = str(headers.with_name("simulated"))
    for gpus in (1, 8):
        os.environ["SIMULATED_CUDA_DEVICES"] = str(gpus)
        show_median(f"doctor, {gpus} simulated GPUs", 3, ulms, "doctor")

    idle = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0); print(flush=True); open(0).read()"
    jobs: list[subprocess.Popen[bytes]] = []
    for count in (1, 200):
        while len(jobs) < count:
            command = [ulms, "run", sys.executable, "-S", "-c", idle]
            job = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert job.stdout and job.stdout.readline(), "a job did not start"
            jobs.append(job)
        show_median(f"top, {count} jobs", 3, ulms, "top", "--once")
    for job in jobs:
        job.communicate()


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ulms = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        time_traces(ulms)
        time_the_rest(ulms)


if __name__ == "__main__":
    main()
