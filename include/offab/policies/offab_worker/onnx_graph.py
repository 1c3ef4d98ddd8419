"""Reads what ONNX Runtime doesn't expose from a model's protobuf, without the package onnx.

The field numbers are those of onnx.proto.
"""

from __future__ import annotations

from collections.abc import Iterator

# For each message, the fields that lead to a tensor or to an attribute, with their messages.
_CHILD_MESSAGES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse_tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "sparse_tensor": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external_data"},
}
_ATTRIBUTE_NAME, _ATTRIBUTE_INTS, _ATTRIBUTE_STRINGS = 1, 8, 9
# The attributes of tree ensembles, which have a field for each tree node and hold no tensor.
_BULK_ATTRIBUTE_PREFIXES = (b"nodes_", b"class_", b"target_")
_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5


def list_external_files(model: bytes) -> list[str]:
    """Return the files that hold the model's weights, relative to its directory.

    Raises ValueError if `model` isn't a protobuf message.
    """
    entries = (dict(_iter_fields(entry)) for entry in _find(memoryview(model), "external_data"))
    return sorted({bytes(entry[2]).decode() for entry in entries if entry[1] == b"location"})


def find_class_labels(model: bytes) -> list[str] | list[int] | None:
    """Return the class labels, if all the classifier operators that list them agree."""
    label_lists: list[list] = []
    for attribute in _find(memoryview(model), "attribute"):
        if _get_attribute_name(attribute).startswith(b"classlabels_"):
            labels: list = []
            for number, value in _iter_fields(attribute):
                if number == _ATTRIBUTE_STRINGS:
                    labels.append(bytes(value).decode())
                elif number == _ATTRIBUTE_INTS:
                    labels.append((_read_varint(value, 0)[0] + 2**63) % 2**64 - 2**63)
            label_lists.append(labels)
    return (
        label_lists[0]
        if label_lists and all(labels == label_lists[0] for labels in label_lists)
        else None
    )


def _find(message: memoryview, target: str, kind: str = "model") -> Iterator[memoryview]:
    """Yield the messages of the kind `target` within `message`, whose kind is `kind`."""
    if kind == target:
        yield message
    if kind == "attribute" and _get_attribute_name(message).startswith(_BULK_ATTRIBUTE_PREFIXES):
        return
    children = _CHILD_MESSAGES.get(kind, {})
    for number, value in _iter_fields(message):
        if number in children:
            yield from _find(value, target, children[number])


def _get_attribute_name(attribute: memoryview) -> bytes:
    names = (value for number, value in _iter_fields(attribute) if number == _ATTRIBUTE_NAME)
    return bytes(next(names, b""))


def _iter_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the encoded value of each field."""
    offset = 0
    while offset < len(message):
        tag, start = _read_varint(message, offset)
        wire_type = tag & 7
        if wire_type == _VARINT:
            offset = _read_varint(message, start)[1]
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(message, start)
            offset = start + length
        elif wire_type in (_FIXED_64, _FIXED_32):
            offset = start + (8 if wire_type == _FIXED_64 else 4)
        else:
            raise ValueError(f"unknown wire type {wire_type}")
        yield tag >> 3, message[start:offset]


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("truncated integer")
