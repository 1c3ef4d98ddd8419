"""The `queue` section of offab.yaml."""

from pydantic import Field

from offab.config.database import Database


class QueueSettings(Database):
    """With no url and no connection, the queue is a SQLite file in the project's store."""

    capacity: int | None = Field(None, ge=1)  # of queued entries; default: gate.top
    # Distinguishes the projects that share a database; default: the project directory's name.
    name: str | None = Field(None, pattern=r"^[\w .-]{1,200}$")
