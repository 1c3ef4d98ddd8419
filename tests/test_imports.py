"""The layers in pyproject.toml order the packages. These tests cover what they can't."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp


def test_modules_form_no_import_cycle():
    """The graph includes imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("offab", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_tests_import_no_other_test_module():
    pattern = re.compile(r"^\s*(?:from|import) tests\b.*\b(?:test_\w+|conftest)\b", re.MULTILINE)
    paths = Path(__file__).parent.rglob("*.py")
    assert [path for path in paths if pattern.search(path.read_text())] == []
