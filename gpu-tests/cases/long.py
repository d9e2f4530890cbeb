"""The cases that need the card to themselves."""

import json
import os
import subprocess
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import jobs
from card import Card
from cases.common import Ballast, Result, digest
from child import GIB
from jobs import DEVICE


def whole_card() -> Result:
    """Saves 4 GiB more activations than the card holds; checkpointing gives the reference."""
    x = torch.randn(1 << 19, 256, device=DEVICE)
    depth = (Card().memory()[0] + 4 * GIB) // x.nbytes
    linears = [nn.Linear(256, 256, device=DEVICE) for _ in range(depth)]
    for linear in linears:
        nn.init.normal_(linear.weight, std=1 / 14)
    model = nn.Sequential(*(nn.Sequential(linear, nn.Tanh()) for linear in linears))

    def gradients(output: torch.Tensor) -> str:
        model.zero_grad()
        output.square().mean().backward()
        return digest(p.grad for p in model.parameters() if p.grad is not None)["digest"]

    expected = gradients(checkpoint_sequential(model, 12, x, use_reentrant=False))
    for _ in range(2):
        assert gradients(model(x)) == expected
    return {"tensor_peak": torch.cuda.max_memory_allocated()}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory_in_use() -> dict[str, int]:
    listing = subprocess.check_output([os.environ["SOAK_ULMS"], "top", "--json"])
    (job,) = (job for job in json.loads(listing) if job["pid"] == os.getpid())
    return {"card": Card().memory()[1], "pinned": job["host_bytes"], "resident": resident_bytes()}


def graph_rounds() -> Result:
    """Makes and destroys graphs, events and pointer tables, and notes the resident memory."""
    ballast, side = Ballast(), torch.cuda.Stream()
    x = torch.randn(256, 256, device=DEVICE)
    systems = torch.randn(64, 16, 16, device=DEVICE) + 8 * torch.eye(16, device=DEVICE)
    resident = []
    with torch.cuda.stream(side):
        for number in range(9300):
            x = (x @ x).tanh()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            y = (x @ x).sin()
            graph.capture_end()
            graph.replay()
            x = y + torch.linalg.lu_factor_ex(systems).LU.mean()
            side.record_event().synchronize()
            del graph, y
            torch.cuda.empty_cache()
            if number % 8 == 0:
                ballast.tensors[number // 8 % len(ballast.tensors)].add_(1)
            if number % 930 == 929:
                resident.append(resident_bytes())
        return {**digest([x, *ballast.sums()]), "resident": resident}


def soak() -> Result:
    """Trains for SOAK_SECONDS, or else for the number of cycles given on standard input."""
    torch.set_float32_matmul_precision("high")
    lengths = [1024, 640, 896, 512, 992, 832, 700, 960, 577, 768, 1000]
    job = jobs.gpt2(layers=6, width=512, vocabulary=8192, lengths=lengths)
    timed = "SOAK_SECONDS" in os.environ
    least_cycles = 4 if timed else int(input())
    losses: list[float] = []
    cycles: list[dict[str, float]] = []
    end = time.monotonic() + float(os.environ.get("SOAK_SECONDS", 0))
    while time.monotonic() < end or len(cycles) < least_cycles:
        start = time.monotonic()
        losses += [job.step(number).item() for number in range(len(lengths))]
        cycles.append({"seconds": time.monotonic() - start, **(memory_in_use() if timed else {})})
    return {**digest([torch.tensor(losses), *job.model.parameters()]), "cycles": cycles}
