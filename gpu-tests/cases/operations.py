"""PyTorch operations whose memory use is hard to see: pointer tables, streams and graphs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import jobs
from cases.common import Ballast, Result, digest
from jobs import DEVICE, scaled


def after_eviction(operations: Sequence[Callable[[], Sequence[Tensor]]]) -> Result:
    """Several rounds, so that a pager that learns the order has copies in flight."""
    ballast, results = Ballast(), []
    for _ in range(3):
        for operation in operations:
            ballast.churn()
            results += [output.double().sum(-1) for output in operation()]
    return digest([*results, *ballast.sums()])


def linalg() -> Result:
    batch, identity = scaled(4096), torch.eye(32, device=DEVICE)
    a = torch.randn(batch, 32, 32, device=DEVICE) + 16 * identity
    b = torch.randn(batch, 32, 32, device=DEVICE)
    factors, positive, upper = torch.linalg.lu_factor(a), a @ a.mT + identity, a.triu()
    return after_eviction(
        [
            lambda: [torch.linalg.solve(a, b)],
            lambda: torch.linalg.lu_factor(a),
            lambda: [torch.linalg.lu_solve(factors.LU, factors.pivots, b)],
            lambda: torch.geqrf(a),
            lambda: torch.linalg.qr(a[:64]),
            lambda: [torch.linalg.solve_triangular(upper, b, upper=True)],
            lambda: [torch.linalg.cholesky(positive)],
        ]
    )


def grouped_gemm() -> Result:
    groups, rows, width = 8, scaled(2048), scaled(1024)
    a = torch.randn(groups * rows, width, device=DEVICE, dtype=torch.bfloat16)
    b = torch.randn(groups, width, width, device=DEVICE, dtype=torch.bfloat16).mT
    ends = torch.arange(1, groups + 1, device=DEVICE, dtype=torch.int32) * rows
    return after_eviction([lambda: [torch.nn.functional.grouped_mm(a, b, offs=ends)]])


def uploaded_tables() -> Result:
    """These two build their tables in pinned memory, and FSDP relies on them."""
    parts = [torch.randn(scaled(512), 1024, device=DEVICE) for _ in range(32)]
    whole, sizes = torch.cat(parts), [len(part) for part in parts]

    def split() -> list[Tensor]:
        pieces = [torch.empty_like(part) for part in parts]
        torch.split_with_sizes_copy(whole, sizes, out=pieces)
        return pieces

    return after_eviction([split, lambda: [torch._chunk_cat(parts, 0, 2)]])


def streams() -> Result:
    ballast = Ballast()
    main = torch.cuda.current_stream()
    weight = torch.randn(2048, 2048, device=DEVICE) / 45
    inputs = [[torch.randn(4096, 2048, device=DEVICE) for _ in range(3)] for _ in range(4)]

    def work(queue: list[Tensor]) -> Tensor:
        stream = torch.cuda.Stream()
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            total = torch.zeros(4096, 2048, device=DEVICE)
            while queue:
                # Dropped by the host while this stream has yet to read it.
                x = queue.pop()
                x.record_stream(stream)
                for _ in range(8):
                    total = (total @ weight).tanh() + x
        main.wait_stream(stream)
        return total

    with ThreadPoolExecutor(len(inputs)) as pool:
        totals = pool.map(work, inputs)
        for _ in range(4):
            ballast.churn()
        return digest([*totals, *ballast.sums()])


def large_graph() -> Result:
    """A whole training step, larger than the budget."""
    job = jobs.perceptron(rows=2048)
    job.optimizer = jobs.adamw(job.model, capturable=True)
    ballast, side, graph = Ballast(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        job.step(0)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = job.step(1)
    losses = []
    for _ in range(3):
        ballast.churn()
        graph.replay()
        losses.append(loss.clone())
    return digest([*losses, *job.model.parameters(), *ballast.sums()])


def graphs() -> Result:
    """One small graph for each capture mode, replayed after its memory was evicted."""
    x, weight = torch.randn(2, 2048, 2048, device=DEVICE)
    (x @ weight).tanh()  # cuBLAS cannot start up during a capture.

    def captured(mode: str) -> Callable[[], list[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode=mode):
            y = (x @ weight / 45).tanh()
            x.add_(y)

        def replay() -> list[Tensor]:
            graph.replay()
            return [x, y]

        return replay

    return after_eviction([captured(mode) for mode in ("global", "thread_local", "relaxed")])
