"""Replays the jobs' traces: beside the measured runs, and on slower links."""

import json
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.results import Record, Results
from bench.summary import Figures, print_figures

SLOWER_LINKS = [25, 12]  # GB/s.
VARIANT = "4/5"


def trace_of(folder: Path, job: str) -> Path:
    return folder.resolve() / f"{job}.trace"


def slowdown(ulms: str, trace: Path, record: Record, options: Sequence[str]) -> float | None:
    """What a user is told of the record's budget. The link and the packing come from the trace."""
    command = [ulms, "simulate", str(trace), "--json", *options, f"--gpu-memory={record.budget}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(f"FAILED: simulating {record.job}: {done.stderr.strip()}")
        return None
    result = json.loads(done.stdout)
    return float(result["slowdown"]) if result["judged_steps"] else None


def print_simulations(results: Results, ulms: str, folder: Path) -> None:
    records = [
        record
        for job in results.jobs()
        if (record := results.passed(job, ulms).get(VARIANT)) and trace_of(folder, job).exists()
    ]
    if not records:
        return
    links: dict[str, list[str]] = {"this link": []}
    links |= {f"{one} GB/s": [f"--link-in={one}", f"--link-out={one}"] for one in SLOWER_LINKS}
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
