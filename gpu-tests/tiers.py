#!/usr/bin/env python3
"""Times a 7B fine-tune in 22 GiB, without a disk and with one, and generation from the disk."""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence

from bench.catalog import WARM_UP_STEPS
from bench.results import Record
from bench.turns import Run, take_turns
from child import GIB

STEPS = WARM_UP_STEPS + 2
CARD = 22 * GIB
# Half of what the model of `generate` takes.
HALF_THE_MODEL = "1.6GiB"


def disk_speeds(ulms: str, folder: str) -> tuple[float, float]:
    """Bytes a second, written and read."""
    environment = {**os.environ, "ULMS_DISK": folder}
    done = subprocess.run([ulms, "doctor", "--json"], env=environment, capture_output=True)
    disk = next(it for it in json.loads(done.stdout)["checks"] if it["topic"] == "disk")
    print(f"Disk: {disk['text']}")
    if not disk["ok"]:
        sys.exit(1)
    return 1e9 * disk["facts"]["write_gb_per_second"], 1e9 * disk["facts"]["read_gb_per_second"]


def runs(ulms: str, folder: str, peers: Sequence[str]) -> list[Run]:
    def limited(job: str, budget: int, host: str, *disk: str) -> Run:
        name = f"{host} and the disk" if disk else host
        return Run(job, name, [str(STEPS)], ulms, budget, ["--host-memory", host, *disk])

    return [
        Run("mistral", "native", [str(STEPS), "link", *peers]),
        limited("mistral", CARD, "30GiB"),
        limited("mistral", CARD, "16GiB", "--disk", folder),
        Run("generate", "native", [str(STEPS)]),
        limited("generate", GIB, HALF_THE_MODEL, "--disk", folder),
    ]


def describe(record: Record, native: Record, speeds: tuple[float, float]) -> None:
    first_two = sum(record.steps[:2]) / sum(native.steps[:2])
    print(f"  {native.ms / record.ms:.1%} of native speed (target with no disk: 85%)")
    print(f"  the first two steps took {first_two:.2f} times the native ones (with no disk: 2)")
    keys = ["peak_host_bytes", "peak_disk_bytes", "disk_bytes_written", "disk_bytes_read"]
    pinned, on_disk, written, read = (record.stats[key] for key in keys)
    print(f"  {pinned / GIB:.1f} GiB pinned, and {on_disk / GIB:.1f} on the disk")
    if on_disk:
        ratio = sum(record.steps) / 1e3 / (written / speeds[0] + read / speeds[1])
        print(
            f"  {written / GIB:.1f} GiB written and {read / GIB:.1f} read, for a peak of"
            f" {native.peak / GIB:.1f}; the steps took {ratio:.2f} times"
            " as long as the disk needs for that (target for mistral: 1.25)"
        )
        print(
            "  GiB written by the end of each step:", *(f"{it / GIB:.2f}" for it in record.written)
        )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ulms", type=os.path.abspath, help="the path of the ulms command")
    parser.add_argument("disk", help="a folder with 30 GiB free")
    parser.add_argument("--peers", nargs="*", choices=["fsdp"], default=[])
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    arguments = parser.parse_args()
    speeds = disk_speeds(arguments.ulms, arguments.disk)
    chosen = runs(arguments.ulms, arguments.disk, arguments.peers)
    natives: dict[str, Record] = {}
    are_right = []
    for run, outcome in take_turns(chosen, len(chosen), arguments.timeout, math.inf):
        record = Record(run.job, run.variant, **outcome.result.get("plain", {}))
        record.stats = dict(outcome.stats)
        native = natives.setdefault(run.job, record)
        are_right.append(outcome.status == 0 and record.digest == native.digest)
        print(f"{run.job}, {run.variant}: ms", *(f"{ms:.0f}" for ms in record.steps), flush=True)
        for extra in {"link", *arguments.peers} & set(outcome.result):
            print(f"  {extra}: {outcome.result[extra]}")
        if not are_right[-1]:
            print("  FAILED:", outcome.failure() if outcome.status != 0 else "other results")
        elif run.ulms:
            describe(record, native, speeds)
    return all(are_right)


if __name__ == "__main__":
    sys.exit(not main())
