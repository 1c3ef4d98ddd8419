"""Keeps a local store, which holds users' rows and the queue, out of version control."""

from fnmatch import fnmatch

from offab.storage.files import Directory

_FILE_NAME = ".gitignore"
_STORE_PATTERNS = ("runs", "work", "extracts", "studies", "queue.db*")


def write_gitignore(store_url: str) -> None:
    """Write a .gitignore in a local store, unless it has one. Call it before writing there.

    If the directory also holds files that aren't the store's, those aren't ignored.
    """
    store = Directory(store_url)
    if not store.is_local or store.exists(_FILE_NAME):
        return
    is_dedicated = all(
        name.endswith(".partial") or any(fnmatch(name, pattern) for pattern in _STORE_PATTERNS)
        for name in store.list_names()
    )
    patterns = ["*"] if is_dedicated else [f"/{pattern}" for pattern in _STORE_PATTERNS]
    store.write(_FILE_NAME, "\n".join(["# Written by offab.", *patterns, ""]))
