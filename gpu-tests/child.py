"""Child processes that report one JSON result, and the two ends of that exchange."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MARK = "RESULT "
MIB = 1 << 20
GIB = 1 << 30


def report(result: Mapping[str, Any]) -> None:
    """Called in the child."""
    print(MARK + json.dumps(result), flush=True)


def answer_calls(server: object) -> dict[str, Any]:
    """Called in the child. Each line of input is a method and its arguments, and gets an answer."""
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(server, name)(*arguments)), flush=True)
    return {}


def python(*arguments: str) -> list[str]:
    return [sys.executable, "-X", "faulthandler", *arguments]


@dataclass
class Outcome:
    status: int | None  # None when the child ran out of time.
    result: dict[str, Any]
    stats: Counter[str]  # Summed over the child's processes.
    stderr: str
    seconds: float

    def failure(self, lines: int = 12) -> str:
        tail = [f"\n    {line[:200]}" for line in self.stderr.strip().splitlines()[-lines:]]
        return ("timed out" if self.status is None else f"status {self.status}") + "".join(tail)


class Child:
    """Starts `command`, under `ulms run OPTIONS` if `ulms` is that command line's start."""

    def __init__(
        self, command: Sequence[str], ulms: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> None:
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        if ulms:
            command = [*ulms, "--stats", str(self.folder / "%p.json"), "--", *command]
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                cwd=HERE,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )

    def finish(self, timeout: float, message: str = "go") -> Outcome:
        """Releases a child that waits on its input, and waits for its end."""
        start, status = time.monotonic(), None
        try:
            self.process.communicate(f"{message}\n".encode(), timeout)
            status = self.process.returncode
        except subprocess.TimeoutExpired:
            # Python's fault handler prints where each thread was.
            self.process.send_signal(signal.SIGABRT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        with self.temporary:
            result: dict[str, Any] = {}
            for line in (self.folder / "out").read_text(errors="replace").splitlines():
                if line.startswith(MARK):
                    result |= json.loads(line.removeprefix(MARK))
            stats: Counter[str] = Counter()
            for file in self.folder.glob("*.json"):
                stats.update(json.loads(file.read_text()))
            stderr = (self.folder / "err").read_text(errors="replace")
        return Outcome(status, result, stats, stderr, time.monotonic() - start)
