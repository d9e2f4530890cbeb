"""Replays the jobs' traces: beside the measured runs, and on slower links."""

import json
import os
import subprocess
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from bench.catalog import WARM_UP_STEPS
from bench.results import Record, Results
from bench.summary import Figures, print_figures

SLOWER_LINKS = [25, 12]  # GB/s.
VARIANT = "4/5"


def trace_of(folder: Path, job: str) -> Path:
    return folder.resolve() / f"{job}.trace"


def packing_options(record: Record) -> list[str]:
    """A trace holds no data, so how well the pages packed comes from the measured run."""
    stats = Counter(record.stats)
    compressed, unchanged = stats["bytes_saved_compressed"], stats["bytes_saved_unchanged"]
    if not compressed and not unchanged:
        return []
    copied = stats["bytes_in"] + stats["bytes_out"] - unchanged
    return [
        f"--compressed-to={1 - compressed / copied}",
        f"--unchanged={unchanged / stats['bytes_out']}",
    ]


def slowdown(ulms: str, trace: Path, record: Record, link: Mapping[str, float]) -> float | None:
    """The simulated time of the timed steps under the record's budget, over that with room."""
    command = [ulms, "simulate", str(trace), "--json", *packing_options(record)]
    command += [f"--link-{way}={speed}" for way, speed in link.items()]
    command += ["--gpu-memory", str(record.budget), str(4 * record.peak)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"FAILED: simulating {record.job}: {done.stderr.strip()}")
        return None
    paged, roomy = (json.loads(line)["step_seconds"] for line in done.stdout.splitlines())
    # The simulator finds steps of its own, such as single tokens, or perhaps none.
    first = len(paged) * WARM_UP_STEPS // len(record.steps)
    return mean(paged[first:]) / mean(roomy[first:]) if first else None


def print_simulations(results: Results, ulms: str, folder: Path) -> None:
    records = [
        record
        for job in results.jobs()
        if (record := results.passed(job, ulms).get(VARIANT)) and trace_of(folder, job).exists()
    ]
    if not records:
        return
    links = {"this link": results.link}
    links |= {f"{speed} GB/s": {"in": speed, "out": speed} for speed in SLOWER_LINKS}
    columns: dict[str, Figures] = {
        "measured": {one.job: one.ms / results.passed(one.job)["native"].ms for one in records}
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        replays = {
            (name, one.job): pool.submit(slowdown, ulms, trace_of(folder, one.job), one, link)
            for name, link in links.items()
            for one in records
        }
    for (name, job), replay in replays.items():
        if figure := replay.result():
            columns.setdefault(name, {})[job] = figure
    print(f"\n{ulms} at {VARIANT}: time over native, measured and then simulated")
    print_figures([record.job for record in records], columns)
