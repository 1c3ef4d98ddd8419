"""The name under which a project's rows are stored, when `queue.name` or its directory changes.

An empty queue would queue running tests again. So the store, which moves with the project, holds
the name that the project last wrote under.
"""

from contextlib import suppress

import sqlalchemy as sa

from offab.config.project import Project
from offab.errors import InputError
from offab.queue.database import DEFAULT_NAME, QueueDatabase
from offab.queue.repository import QueueRepository
from offab.storage.files import Directory

_NAME_FILE = "queue-name"


def resolve_queue_name(
    project: Project, database: QueueDatabase, connection: sa.Connection | None
) -> str:
    """Return the configured name, or in a private file the earlier name that has the rows.

    Raises InputError if, in a shared database, a default name would start an empty queue. The
    project may have been renamed or copied, and only a renamed one owns the earlier rows.
    """

    def has_rows(name: str) -> bool:
        return QueueRepository(connection, name).has_rows()

    if connection is None or has_rows(database.name):
        return database.name
    settings, stored_name = project.settings.queue, _read_stored_name(project)
    if database.is_private:
        names = filter(None, (stored_name, DEFAULT_NAME, project.root.name))
        return next(filter(has_rows, names), database.name)
    is_in_store = not (settings.url or settings.connection)
    if settings.name is None:
        earlier_name = stored_name
    else:
        earlier_name = DEFAULT_NAME if is_in_store and settings.name == project.root.name else None
    if earlier_name and has_rows(earlier_name):
        raise InputError(
            f"The queue at {database} has no rows under the name '{database.name}', but this "
            f"project's store was used with the name '{earlier_name}'. To keep that queue, set "
            f"`queue.name: {earlier_name}` in {project.root / 'offab.yaml'}. To start an empty "
            "one, set queue.name to a new name."
        )
    return database.name


def store_queue_name(project: Project, name: str) -> None:
    """Write `name` to the store, unless it is the one that a missing file implies."""
    if name != (_read_stored_name(project) or DEFAULT_NAME):
        Directory(project.store_url).write(_NAME_FILE, name)


def _read_stored_name(project: Project) -> str | None:
    with suppress(FileNotFoundError):
        return Directory(project.store_url).read(_NAME_FILE).decode()
    return None
