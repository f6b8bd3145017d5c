"""`lint-imports` finds circles among siblings. This finds those that run through a package's `__init__`."""

from graphlib import TopologicalSorter

import pytest


def test_no_module_imports_itself_by_way_of_others():
    graph = pytest.importorskip("grimp").build_graph("untranspose", cache_dir=None)  # it comes with import-linter
    TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in graph.modules}).prepare()
