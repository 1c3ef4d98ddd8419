"""Lists object storage. Imports no numeric library.

fsspec's `glob` isn't used: it omits a directory whose listing fails, and returns names without
the account of an Azure URL.
"""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

import fsspec

from offab.errors import InputError

type Listing = Iterator[tuple[str, dict[str, Any]]]  # each URL with its fsspec metadata

_LOCAL_FILESYSTEM = fsspec.filesystem("file")
_EXTRAS_BY_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("abfs", "abfss", "az"), "azure"),
}


def get_filesystem(url: str) -> Any:
    """Return the fsspec filesystem for a URL or a local path."""
    if "://" not in url:
        return _LOCAL_FILESYSTEM
    try:
        # A day's file may arrive at any time, so a cached listing would go stale.
        return fsspec.url_to_fs(url, use_listings_cache=False)[0]
    except (ImportError, ValueError) as error:
        extra = _EXTRAS_BY_SCHEME.get(url.partition("://")[0])
        remedy = f" Install offab's extra '{extra}'." if isinstance(error, ImportError) else ""
        raise InputError(f"{url} can't be opened: {error}.{remedy if extra else ''}") from None


def list_matching_objects(pattern: str) -> Listing:
    """Yield the files that the glob `pattern` matches, and those under matching directories."""
    scheme, _, path = pattern.rstrip("/").partition("://")
    first, *segments = path.split("/")
    with translate_listing_errors(pattern):
        for url, info in _expand_segments(f"{scheme}://{first}", segments):
            if info["type"] == "file" and not url.endswith("/"):
                yield url, info


def list_directory(url: str) -> Listing:
    """Yield the children of the directory `url`. One that doesn't exist has none."""
    filesystem = get_filesystem(url)
    with suppress(FileNotFoundError, NotADirectoryError):
        yield from _attach_urls(url, filesystem.ls(url, detail=True))


@contextmanager
def translate_listing_errors(url: str) -> Iterator[None]:
    """Raise InputError if access to `url` is denied, and ConnectionError for other failures."""
    try:
        yield
    except PermissionError as error:
        raise InputError(
            f"{url} can't be listed: {error}. Check the credentials, which must allow listing "
            "every directory that the path matches."
        ) from None
    except OSError as error:
        raise ConnectionError(f"{url} can't be listed: {error}") from None


def _expand_segments(url: str, segments: list[str]) -> Listing:
    """Yield the entries at or below `url`/`segments`. `url` has no wildcard."""
    while segments and not glob.has_magic(segments[0]):
        url, segments = f"{url}/{segments[0]}", segments[1:]
    if not segments:
        with suppress(FileNotFoundError):
            info = get_filesystem(url).info(url)
            yield from _list_recursively(url) if info["type"] == "directory" else [(url, info)]
    elif segments[0] == "**":
        regex = glob.translate("/".join([*segments, "**"]), recursive=True, include_hidden=True)
        for child, info in _list_recursively(url):
            if re.match(regex, f"{child.removeprefix(f'{url}/')}/"):
                yield child, info
    else:
        for child, info in list_directory(url):
            if not fnmatchcase(child.rpartition("/")[2], segments[0]):
                continue
            if info["type"] == "directory":
                yield from _expand_segments(child, segments[1:])
            elif len(segments) == 1:
                yield child, info


def _list_recursively(url: str) -> Listing:
    if url.partition("://")[0] in _EXTRAS_BY_SCHEME:  # one flat listing, which raises its errors
        yield from _attach_urls(url, list(get_filesystem(url).find(url, detail=True).values()))
        return
    for child, info in list_directory(url):
        yield from _list_recursively(child) if info["type"] == "directory" else [(child, info)]


def _attach_urls(directory_url: str, entries: list[dict[str, Any]]) -> Listing:
    """Rebuild the URL of each entry below `directory_url`, keeping its scheme and authority."""
    prefix = get_filesystem(directory_url)._strip_protocol(directory_url).rstrip("/") + "/"
    for info in entries:
        name = info["name"].rstrip("/") if info["type"] == "directory" else info["name"]
        if name.startswith(prefix) and name != prefix:
            yield f"{directory_url}/{name.removeprefix(prefix)}", info
