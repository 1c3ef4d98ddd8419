"""The existence, size and version of whatever a path names: files, or a table's snapshot."""

from pathlib import Path

from offab.sources.factory import create_snapshot_source
from offab.sources.files import compute_crc32, find_files, require_files
from offab.storage.files import compute_digest


def require_input(path: str, root: Path) -> None:
    """Raise InputError unless `path` names a table or matches a file."""
    if not create_snapshot_source(path, root):
        require_files(path, root)


def compute_fingerprint(path: str, root: Path) -> str:
    """Return a digest of the snapshot, or of metadata that changes with the files."""
    if source := create_snapshot_source(path, root):
        return source.compute_digest()
    return compute_digest([(file.name, file.size, file.version) for file in find_files(path, root)])


def compute_content_digest(path: str, root: Path) -> str:
    """Return a digest of the snapshot or the files' bytes, which copying doesn't change."""
    if source := create_snapshot_source(path, root):
        return source.compute_digest()
    return compute_digest([(file.size, compute_crc32(file)) for file in find_files(path, root)])


def sum_file_sizes(path: str, root: Path) -> int:
    """Return the total size in bytes of the snapshot's data files, or of the matching files."""
    if source := create_snapshot_source(path, root):
        return sum(partition.size for partition in source.list_partitions())
    return sum(file.size for file in find_files(path, root))
