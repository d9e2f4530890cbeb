"""Tests of import_cycles.py, which scripts/lint runs before it trusts that script."""

import unittest

from import_cycles import cycles, imports


def files_in_cycles(sources: dict[str, str]) -> set[str]:
    return {file for cycle in cycles(imports(sources)) for file in cycle}


class ImportCycles(unittest.TestCase):
    def test_trees_and_paths_are_imports(self) -> None:
        sources = {
            "a.rs": "use crate::{b::{self as bee}, d};",
            "b.rs": "fn f() { crate::c::g() }",
            "c.rs": "use super::a::*;",
            "d.rs": "",
        }
        self.assertEqual(files_in_cycles(sources), {"a.rs", "b.rs", "c.rs"})

    def test_a_reexported_name_counts_for_the_file_that_defines_it(self) -> None:
        for exported in ("A", "*"):
            sources = {
                "p/mod.rs": f"mod a; mod b; pub use a::{exported}; pub use b::B;",
                "p/a.rs": "use super::B; pub struct A;",
                "p/b.rs": "use super::A; pub struct B;",
            }
            self.assertEqual(files_in_cycles(sources), {"p/a.rs", "p/b.rs"})

    def test_a_parent_imports_only_what_it_uses(self) -> None:
        parent = "mod a; pub use a::A; pub struct Shared;"
        sources = {"p/mod.rs": parent, "p/a.rs": "use super::Shared; pub struct A;"}
        self.assertEqual(files_in_cycles(sources), set())
        for use in ("fn f(_: A) {}", "fn f() { a::g() }"):
            self.assertEqual(files_in_cycles(sources | {"p/mod.rs": parent + use}), set(sources))

    def test_comments_strings_and_a_files_own_tests_are_no_imports(self) -> None:
        sources = {
            "lib.rs": "mod a; use a::A;",
            "a.rs": """// crate::X
                const A: (char, &str) = ('"', "crate::X }");
                mod tests { use super::*; }""",
        }
        self.assertEqual(files_in_cycles(sources), set())


if __name__ == "__main__":
    unittest.main()
