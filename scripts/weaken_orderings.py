#!/usr/bin/env python3
"""Weakens each memory ordering in core/ in turn, and reports those that no loom model notices.

Usage: scripts/weaken_orderings.py [PART_OF_A_PATH]

A copy of the tree is built once, with every ordering behind a switch that is read at run time.
A survivor fails the run unless the comment above its statement has a line `// Unmodelled: reason`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "weakened"
MODEL_TIMEOUT_SECONDS = 600

# Comments and imports are matched only to be passed over.
ORDERING = re.compile(
    r"//[^\n]*|\buse\s[^;]*;"
    r"|(?P<fence>\b(?:\w+::)*fence\()?\b(?:\w+::)*(?P<name>Acquire|Release|AcqRel|SeqCst)\b"
)
UNIT_TESTS = re.compile(r"^#\[cfg\((all\()?test\b.*\nmod \w+ \{", re.MULTILINE)
ONE_STEP_WEAKER = {
    "Acquire": ["Relaxed"],
    "Release": ["Relaxed"],
    "AcqRel": ["Acquire", "Release"],
    "SeqCst": ["AcqRel"],
}
SWITCH = """
mod switch {
    extern crate std;
    use core::sync::atomic::Ordering::{self, *};
    use std::sync::LazyLock;

    static CHOICE: LazyLock<Option<(usize, Ordering)>> = LazyLock::new(|| {
        let choice = std::env::var("WEAKEN").ok()?;
        let (site, name) = choice.split_once(' ')?;
        let is_named = |ordering: &Ordering| std::format!("{ordering:?}") == name;
        Some((site.parse().ok()?, [Relaxed, Acquire, Release, AcqRel].into_iter().find(is_named)?))
    });

    pub fn ordering(site: usize, shipped: Ordering) -> Ordering {
        CHOICE.filter(|choice| choice.0 == site).map_or(shipped, |choice| choice.1)
    }

    // A Relaxed fence panics, which would pass for a model's finding.
    pub fn fence(ordering: Ordering) {
        if ordering != Relaxed {
            loom::sync::atomic::fence(ordering);
        }
    }
}
"""


@dataclass
class Site:
    """One use of an ordering stronger than Relaxed."""

    path: Path
    line: int
    name: str
    is_fence: bool
    excuse: str | None

    def weaker(self) -> list[str]:
        """The orderings to try. Loom already treats a SeqCst access as acquire-release."""
        if self.name == "SeqCst" and not self.is_fence:
            return ["Relaxed"]
        return ONE_STEP_WEAKER[self.name]


@dataclass
class Model:
    """One loom test."""

    binary: Path
    name: str

    def passes(self, choice: str) -> bool:
        """Runs the model with one ordering weakened."""
        result = subprocess.run(
            [self.binary, "--exact", self.name],
            env={**os.environ, "WEAKEN": choice, "RUST_BACKTRACE": "0"},
            capture_output=True,
            timeout=MODEL_TIMEOUT_SECONDS,
            check=False,
        )
        return result.returncode == 0


def excuse_above(text_before: str) -> str | None:
    """The reason given in the comment above the statement that `text_before` ends in."""
    comment: list[str] = []
    for line in map(str.strip, reversed(text_before.split("\n")[:-1])):
        if line.startswith("//"):
            comment.insert(0, line.lstrip("/ "))
        elif comment or not line or line.endswith((";", "{", "}")):
            break
    return " ".join(comment).partition("Unmodelled: ")[2] or None


def add_switches(path: Path, sites: list[Site]) -> None:
    """Rewrites one file of the copy, and appends its orderings to `sites`."""
    source = path.read_text()
    unit_tests = UNIT_TESTS.search(source)
    shipped = source[: unit_tests.start()] if unit_tests else source

    def switched(match: re.Match[str]) -> str:
        name, is_fence = match["name"], bool(match["fence"])
        if not name:
            return match[0]
        before = source[: match.start()]
        line = before.count("\n") + 1
        sites.append(Site(path.relative_to(COPY), line, name, is_fence, excuse_above(before)))
        call = f"crate::switch::ordering({len(sites) - 1}, core::sync::atomic::Ordering::{name})"
        return f"crate::switch::fence({call}" if is_fence else call

    path.write_text(ORDERING.sub(switched, shipped))


def make_copy() -> list[Site]:
    """Copies the tree and puts the core's orderings behind switches."""
    shutil.rmtree(COPY / "core", ignore_errors=True)
    shutil.rmtree(COPY / "loom-tests", ignore_errors=True)
    ignored = shutil.ignore_patterns("target", ".git")
    shutil.copytree(ROOT, COPY, ignore=ignored, dirs_exist_ok=True)
    sites: list[Site] = []
    for path in sorted((COPY / "core" / "src").rglob("*.rs")):
        if "atomic" in path.read_text():
            add_switches(path, sites)
    with (COPY / "core" / "src" / "lib.rs").open("a") as library:
        library.write(SWITCH)
    return sites


def build_models() -> Iterator[Model]:
    """Builds the copy's loom tests and lists them."""
    build = subprocess.run(
        [COPY / "scripts" / "loom", "--no-run", "--message-format=json"],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    for message in map(json.loads, build.stdout.splitlines()):
        if binary := message.get("executable"):
            listing = subprocess.check_output([binary, "--list"], text=True)
            for name in re.findall(r"^(\S+): test$", listing, re.MULTILINE):
                yield Model(Path(binary), name)


def nearest_first(models: list[Model], site: Site) -> list[Model]:
    """Puts first the models whose file is named after the site's file or directory."""
    names = {*site.path.parts, site.path.stem}
    return sorted(models, key=lambda model: model.binary.name.rpartition("-")[0] not in names)


def main() -> int:
    """Returns 1 if an ordering survives with no written reason."""
    wanted = sys.argv[1] if len(sys.argv) > 1 else ""
    sites = make_copy()
    chosen = [(number, site) for number, site in enumerate(sites) if wanted in str(site.path)]
    if not chosen:
        sys.exit(f"No file with orderings has {wanted!r} in its path.")
    models = list(build_models())
    if broken := [model.name for model in models if not model.passes("")]:
        sys.exit(f"These models fail with nothing weakened: {', '.join(broken)}")

    counts = {"caught": 0, "explained": 0, "SURVIVED": 0}
    for number, site in chosen:
        for weaker in site.weaker():
            ordered = nearest_first(models, site)
            catcher = next((m for m in ordered if not m.passes(f"{number} {weaker}")), None)
            outcome = "caught" if catcher else "explained" if site.excuse else "SURVIVED"
            detail = catcher.name if catcher else site.excuse or "no model and no reason"
            counts[outcome] += 1
            print(
                f"{site.path}:{site.line} {site.name} -> {weaker}: {outcome}: {detail}", flush=True
            )
    print(", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items()))
    return 1 if counts["SURVIVED"] else 0


if __name__ == "__main__":
    sys.exit(main())
