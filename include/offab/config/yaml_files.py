"""Reads a YAML file within the size limits, with errors that name the file."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from offab.errors import InputError
from offab.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_VALUES

_MAX_EXPANDED_BYTES = 4 * MAX_YAML_BYTES


class _TooLargeError(Exception):
    """Its message names the limit that a file exceeds."""


class _Loader(yaml.SafeLoader):
    """Keeps names such as 007, 1.10 and `no` as strings; each setting parses its own value."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._expanded_sizes: dict[yaml.Node, int] = {}  # with every alias expanded

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_YAML_DEPTH:
            raise _TooLargeError(f"is nested more than {MAX_YAML_DEPTH} levels deep")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if node not in self._expanded_sizes:
            if isinstance(node, yaml.ScalarNode):
                size = len(node.value)
            else:
                is_mapping = isinstance(node, yaml.MappingNode)
                children = chain.from_iterable(node.value) if is_mapping else node.value
                size = sum(
                    self._expanded_sizes.get(child, _MAX_EXPANDED_BYTES) for child in children
                )
            self._expanded_sizes[node] = size + 8
        is_recursive = node.end_mark is None
        if self._expanded_sizes[node] > _MAX_EXPANDED_BYTES or is_recursive:
            raise _TooLargeError(f"has aliases that expand to over {_MAX_EXPANDED_BYTES >> 20} MB")
        if len(self._expanded_sizes) > MAX_YAML_VALUES:
            raise _TooLargeError(f"has more than {MAX_YAML_VALUES:,} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in keys.items():
            if count > 1:
                problem = f"the key '{key}' appears {count} times; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        for key, _ in node.value:
            if key.tag.endswith(":null"):
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: Path) -> Any:
    """Parse a file, with every non-null scalar as a string. Raise InputError if it is invalid."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_YAML_BYTES + 1)
        if len(text) > MAX_YAML_BYTES:
            raise _TooLargeError(f"is larger than {MAX_YAML_BYTES >> 20} MB")
        return yaml.load(text, _Loader)
    except _TooLargeError as error:
        raise InputError(f"{path} {error}, which is the limit. Simplify it.") from None
    except FileNotFoundError, NotADirectoryError:
        raise InputError(f"{path} doesn't exist.") from None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} isn't valid YAML: {_format_yaml_error(error)}.") from None


def read_yaml_section(path: Path, key: str) -> Any:
    """Return a top-level key's value, or None, even if another section has a syntax error."""
    try:
        document = read_yaml(path)
    except InputError:
        try:
            # The key's line, and each following line that is indented, empty or a comment.
            pattern = rb"^%b *:.*(\n([ \t#].*|\r?$))*" % re.escape(key.encode())
            section = re.search(pattern, path.read_bytes(), re.MULTILINE)
            document = yaml.load(section[0], _Loader) if section else None
        except OSError, yaml.YAMLError, _TooLargeError:
            return None
    return document.get(key) if isinstance(document, dict) else None


def _format_yaml_error(error: yaml.YAMLError) -> str:
    """Return one line with the line numbers, since reports show only a message's first line."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return " ".join(str(error).split())
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    return ", ".join(
        f"{text} (line {mark.line + 1}, column {mark.column + 1})" if mark else text
        for text, mark in parts
        if text
    )
