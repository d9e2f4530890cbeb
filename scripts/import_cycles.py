#!/usr/bin/env python3
"""Fails if the Rust files under a source folder import each other in a cycle.

A file imports another if it names one of its items, in a `use` or in a path. A name that is
re-exported counts for the file that defines it. Declaring a child with `mod`, and re-exporting from
it with `pub use`, are not imports. Method calls name no path, so they are not seen.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]
Graph = dict[str, set[str]]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TOKEN = re.compile(
    r"(?P<public>\bpub(?:\([^)]*\))?\s+)?\buse\s+(?P<tree>[\w\s:{},*$]+);"
    r"|\bmod\s+\$?(?P<inline>\w+)\s*\{"
    r"|(?<![\w:])(?P<path>\w+(?:::\w+)+)"
    r"|(?P<brace>[{}])"
)
DEFINITION = re.compile(r"\b(?:struct|enum|union|trait|type|fn|const|static)\s+(?=(\w+))")


@dataclass
class Module:
    """One file. The paths in it are made absolute, and its inline modules count as part of it."""

    file: str
    defined: set[str] = field(default_factory=set)
    aliases: dict[str, Name] = field(default_factory=dict)
    globs: list[Name] = field(default_factory=list)
    paths: list[Name] = field(default_factory=list)


def leaves(tree: str) -> Iterator[tuple[Name, str]]:
    """Each path in a `use` tree, with the name that it gets."""
    prefixes: list[Name] = [()]
    for text, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        words, _, alias = " ".join(text.split()).partition(" as ")
        path = prefixes[-1] + tuple(re.findall(r"\w+|\*", words))
        if end == "{":
            prefixes.append(path)
        elif words:
            path = path[:-1] if path[-1] == "self" else path
            yield path, alias or path[-1]
        if end == "}":
            prefixes.pop()


def absolute(path: Name, scope: Name) -> Name:
    """A path from another crate becomes a name in `scope` that leads nowhere."""
    if path[0] == "crate":
        return path[1:]
    while path and path[0] in ("self", "super"):
        scope, path = scope[:-1] if path[0] == "super" else scope, path[1:]
    return scope + path


def parse(name: Name, file: str, source: str) -> Module:
    code = COMMENT_OR_LITERAL.sub(" ", source)
    module = Module(file, set(DEFINITION.findall(code)))
    children = set(re.findall(r"\bmod\s+(\w+)\s*;", code))
    # Each open brace has an entry, which is its name if it opens an inline module.
    braces: list[str | None] = []

    def locate(path: Name) -> Name:
        inline = tuple(filter(None, braces))
        return absolute(path, name + inline if path[0] == "super" else name)

    for token in TOKEN.finditer(code):
        if token["tree"]:
            for written, alias in leaves(token["tree"]):
                path = locate(written)
                if alias == "*":
                    path = path[:-1]
                    module.globs.append(path)
                else:
                    module.aliases[alias] = path
                is_from_child = any(path[: len(name) + 1] == (*name, it) for it in children)
                if not (token["public"] and is_from_child):
                    module.paths.append(path)
        elif token["path"]:
            module.paths.append(locate(tuple(token["path"].split("::"))))
        elif token["brace"] == "}":
            braces.pop()
        else:
            braces.append(token["inline"])
    # A parent that uses what it re-exports does import it.
    body = set(re.findall(r"(?<![\w.:])\w+", re.sub(r"\buse\s[^;]*;", "", code)))
    module.paths += [path for it, path in module.aliases.items() if it in body - children]
    return module


def owner(path: Name, modules: dict[Name, Module], seen: frozenset[Name] = frozenset()) -> Name:
    """The module that defines what `path` names."""
    length = max(n for n in range(len(path) + 1) if n == 0 or path[:n] in modules)
    name, rest = path[:length], path[length:]
    if not rest or path in seen or name not in modules:
        return name
    module, seen = modules[name], seen | {path}
    target = module.aliases.get(rest[0])
    if target is not None and target[: length + 1] != path[: length + 1]:
        return owner(target + rest[1:], modules, seen)
    if rest[0] not in module.defined:
        for glob in filter(modules.__contains__, module.globs):
            found = owner(glob + rest, modules, seen)
            if found in modules and rest[0] in modules[found].defined:
                return found
    return name


def imports(sources: dict[str, str]) -> Graph:
    """What each file imports. `sources` has the text of each, by its path in the source folder."""
    modules = {}
    for file, source in sources.items():
        name = Path(file).with_suffix("").parts
        if name[-1] == "mod" or name in (("lib",), ("main",)):
            name = name[:-1]
        modules[name] = parse(name, file, source)

    graph: Graph = {}
    for module in modules.values():
        owners = {owner(path, modules) for path in module.paths}
        graph[module.file] = {modules[it].file for it in owners if it in modules} - {module.file}
    return graph


def cycles(graph: Graph) -> Iterator[list[str]]:
    """Cycles, each ending where it starts, until none would be left without their first imports."""
    left = {file: sorted(imported) for file, imported in sorted(graph.items())}
    while True:
        try:
            TopologicalSorter(left).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            left[cycle[0]].remove(cycle[1])
            yield cycle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="the `src` folder of a crate")
    arguments = parser.parse_args()
    status = 0
    for folder in arguments.folders:
        sources = {str(it.relative_to(folder)): it.read_text() for it in folder.rglob("*.rs")}
        if not sources:
            parser.error(f"{folder} has no Rust files")
        for cycle in cycles(imports(sources)):
            print(f"{folder}: import cycle: {' -> '.join(cycle)}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
