"""What a run of the benchmark has measured, and its file."""

import json
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from statistics import mean

from bench.catalog import OFFLOADING_PEERS, WARM_UP_STEPS

# A peer that keeps more of the native peak than this has not made room, however fast it is.
MOST_THAT_A_PEER_KEEPS = 0.9


def share_of_peak(variant: str) -> Fraction | None:
    """The share that a variant such as 4/5 or 95% names."""
    with suppress(ValueError, ZeroDivisionError):
        return Fraction(variant[:-1]) / 100 if variant.endswith("%") else Fraction(variant)
    return None


def this_machine() -> str:
    """The cards, and which boot this is. Timings are comparable only within one of these."""
    cards = "no GPU"
    with suppress(OSError):
        cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.strip()
    return f"{cards}, boot {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


@dataclass
class Record:
    job: str
    variant: str
    ulms: str | None = None  # The command's path. The native run and the peers have none.
    budget: int | None = None
    failure: str | None = None
    steps: list[float] = field(default_factory=list)  # Milliseconds, with the warm-up.
    peak: int = 0  # Of the tensors, from the second step on.
    reserved: int = 0  # The peak of PyTorch's cache.
    digest: str = ""  # Of every step's loss or output.
    seconds: float = 0  # From building the model to the end of the last step.
    written: list[int] = field(default_factory=list)  # Bytes, by the end of each step.
    stats: dict[str, float] = field(default_factory=dict)

    @property
    def ms(self) -> float:
        return mean(self.steps[WARM_UP_STEPS:])


@dataclass
class Results:
    machine: str
    environment: dict[str, str] = field(default_factory=dict)  # Added to the runs under ulms.
    link: dict[str, float] = field(default_factory=dict)  # GB/s in, out, and each way at once.
    records: list[Record] = field(default_factory=list)

    @staticmethod
    def read(file: Path) -> "Results":
        fields = json.loads(file.read_text())
        return Results(**{**fields, "records": [Record(**one) for one in fields["records"]]})

    def write(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self), indent=1))

    def jobs(self) -> list[str]:
        return list(dict.fromkeys(record.job for record in self.records))

    def binaries(self) -> list[str]:
        return list(dict.fromkeys(record.ulms for record in self.records if record.ulms))

    def passed(self, job: str, ulms: str | None = None) -> dict[str, Record]:
        """By variant. Without `ulms`, these are the native run and the peers."""
        return {
            record.variant: record
            for record in self.records
            if (record.job, record.ulms) == (job, ulms) and not record.failure
        }

    def best_peer(self, job: str) -> Record | None:
        """The fastest of the offloading peers that make room."""
        runs = self.passed(job)
        peers = [runs[name] for name in OFFLOADING_PEERS if name in runs]
        useful = [one for one in peers if one.peak <= MOST_THAT_A_PEER_KEEPS * runs["native"].peak]
        return min(useful, key=lambda peer: peer.ms, default=None)

    def budget(self, job: str, variant: str) -> int | None:
        """None if the peak that it depends on has not been measured."""
        runs = self.passed(job)
        if share := share_of_peak(variant):
            return int(runs["native"].peak * share) if "native" in runs else None
        name = variant.removeprefix("at-")
        peer = self.best_peer(job) if name == "peer" else runs.get(name)
        return peer.peak if peer else None
