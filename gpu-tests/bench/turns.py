"""Starts processes together, because imports are slow, and then gives each the card alone."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from child import MARK, Child, Outcome, python


@dataclass
class Run:
    job: str
    variant: str
    arguments: Sequence[str]  # For timed_job.py, after the job.
    ulms: str | None = None
    budget: int | None = None
    options: Sequence[str] = ()  # For `ulms run`.
    environment: Mapping[str, str] = field(default_factory=dict)

    def start(self) -> Child:
        budget = ["--gpu-memory", str(self.budget)] if self.budget else []
        wrapper = [self.ulms, "run", *budget, *self.options] if self.ulms else []
        return Child(python("timed_job.py", self.job, *self.arguments), wrapper, self.environment)


def is_starting(child: Child) -> bool:
    """Its first report says that it is ready."""
    return child.process.poll() is None and MARK.encode() not in (child.folder / "out").read_bytes()


def take_turns(
    runs: Sequence[Run], together: int, timeout: float, deadline: float
) -> Iterator[tuple[Run, Outcome]]:
    """No run begins after `deadline`, which is on the monotonic clock."""
    for first in range(0, len(runs), together):
        if time.monotonic() > deadline:
            return
        began = time.monotonic()
        waiting = [(run, run.start()) for run in runs[first : first + together]]
        try:
            # A process that is still importing would slow the one that is being timed.
            while time.monotonic() < began + timeout and any(is_starting(c) for _, c in waiting):
                time.sleep(0.1)
            print(f"{len(waiting)} started in {time.monotonic() - began:.0f} s", flush=True)
            while waiting and time.monotonic() < deadline:
                run, child = waiting.pop(0)
                yield run, child.finish(timeout)
        finally:
            for _, child in waiting:
                child.process.kill()
            for _, child in waiting:
                child.process.wait()
                child.temporary.cleanup()
