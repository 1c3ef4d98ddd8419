"""The pages on the method stay in step with the code that they link to."""

import re
from pathlib import Path

import pytest

from offab.stats import constants

DOCS = Path(__file__).parents[2] / "docs"
CODE_LINK = re.compile(r"\[`([\w.]+)(?<!\.py)`\]\(([\w./]+\.py)\)")


@pytest.mark.parametrize("page", ["method.md", "gate.md", "estimators.md"])
def test_each_linked_name_is_defined_in_the_linked_file(page):
    links = CODE_LINK.findall((DOCS / page).read_text())
    assert links
    for qualified_name, path in links:
        source = (DOCS / path).read_text()
        for name in qualified_name.split("."):
            assert re.search(rf"(def |class |\n){name}\b", source), (qualified_name, path)


def test_the_table_of_constants_lists_every_constant():
    table = (DOCS / "method.md").read_text().partition("## The constants")[2]
    assert set(re.findall(r"`([A-Z_]+)`", table)) == set(filter(str.isupper, vars(constants)))
