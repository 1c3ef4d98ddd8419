"""Deterministic assignment of users to groups, by a hash that any language can reproduce."""

from collections.abc import Sequence
from hashlib import sha256


def assign_group(user_id: str | int, salt: str, groups: Sequence[str]) -> str:
    """Return `groups[hash % len(groups)]`.

    The hash is the first 4 bytes, big-endian, of SHA-256("SALT:USER_ID") in UTF-8. Different salts
    give independent assignments.
    """
    digest = sha256(f"{salt}:{user_id}".encode()).digest()
    return groups[int.from_bytes(digest[:4], "big") % len(groups)]
