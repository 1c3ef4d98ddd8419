"""The queue's database: its location, transactions and migrations. Writers are serialized."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from offab.config.project import Project
from offab.errors import InputError
from offab.queue.errors import QueueUnavailable
from offab.queue.tables import REVISION, VERSION_TABLE
from offab.runtime.paths import stat_or_none
from offab.storage.gitignore import write_gitignore

DEFAULT_NAME = "default"
LOCK_TIMEOUT_SECONDS = 60
_CORRUPTION_ERROR_NAMES = ("SQLITE_NOTADB", "SQLITE_CORRUPT")
_ALEMBIC_LOCK = threading.Lock()  # Alembic keeps the running migration in module globals


class QueueDatabase:
    """The database of one project's queue. Each transaction opens its own connection.

    Attributes:
        url: The SQLAlchemy URL.
        file: The SQLite file; None for PostgreSQL.
        name: The configured value of each table's `project` column; see `resolve_queue_name`.
        is_private: Whether it is a SQLite file inside the project's directory.
    """

    def __init__(self, project: Project) -> None:
        settings = project.settings.queue
        is_default = not (settings.url or settings.connection)
        store = project.root / ".offab" if "://" in project.store_url else project.store_url
        self._local_store = Path(store)
        if is_default:
            self.url = sa.URL.create("sqlite", database=str(self._local_store / "queue.db"))
        else:
            self.url = settings.resolve_url(project.root)
        backend = self.url.get_backend_name()
        is_persistent = self.url.database and not self.url.database.endswith(":memory:")
        if backend not in ("sqlite", "postgresql") or not is_persistent:
            raise InputError(
                "offab.yaml: queue needs a SQLite file or a PostgreSQL database, such as "
                "sqlite:///queue.db or postgresql://user:${DB_PASSWORD}@host/offab, but its URL "
                f"has backend={backend!r} and database={self.url.database!r}."
            )
        self.file = Path(str(self.url.database)) if backend == "sqlite" else None
        # A file inside the project moves with it, so it must not depend on the directory's name.
        self.is_private = self.file is not None and self.file.resolve().is_relative_to(project.root)
        self.name = settings.name or (
            DEFAULT_NAME if self.is_private or is_default else project.root.name
        )

    def __str__(self) -> str:
        # The URL's query may hold a password, which SQLAlchemy doesn't redact.
        return str(self.file or self.url.set(query={}))

    @contextmanager
    def begin_read(self) -> Iterator[sa.Connection | None]:
        """Yield a connection, or None if the queue doesn't exist. Migrates, but never creates."""
        if self.file and not stat_or_none(self.file):
            yield None
            return
        with self._connect() as connection:
            revision = _read_revision(connection)
            if revision not in (None, REVISION):
                self._migrate(connection)
            yield connection if revision else None

    @contextmanager
    def begin_write(self) -> Iterator[sa.Connection]:
        """Yield a connection that holds this queue's write lock, and commit on success."""
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            if self.file.parent == self._local_store:
                write_gitignore(str(self._local_store))
        with self._connect() as connection:
            if _read_revision(connection) != REVISION:
                self._migrate(connection)
            self._acquire_lock(connection, f"queue {self.name}")
            yield connection
            connection.commit()

    def check_integrity(self) -> None:
        """Raise InputError if a SQLite file is corrupt. Only connects to PostgreSQL."""
        with self.begin_read() as connection:
            if connection is not None and self.file:
                status = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
                if status != "ok":
                    raise self._make_corruption_error(status.splitlines()[-1])

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            with self._create_engine().connect() as connection:
                yield connection
        except sa.exc.DatabaseError as error:
            cause = str(error.orig).strip().splitlines()[0]
            if getattr(error.orig, "sqlite_errorname", "").startswith(_CORRUPTION_ERROR_NAMES):
                raise self._make_corruption_error(cause) from None
            if isinstance(error, sa.exc.OperationalError):
                raise QueueUnavailable(f"The queue at {self} is unavailable: {cause}") from error
            raise

    def _make_corruption_error(self, cause: str) -> InputError:
        return InputError(
            f"The queue at {self} is corrupt ({cause}). Restore it from a backup, or move the "
            "file to start an empty queue. A dry run doesn't need the queue."
        )

    def _create_engine(self) -> sa.Engine:
        options: dict[str, Any] = {"connect_args": {"timeout": LOCK_TIMEOUT_SECONDS}}
        if not self.file:
            # A writer must see the previous writer's commit, whatever the server's default level.
            options = {"connect_args": {"connect_timeout": 10}, "isolation_level": "READ COMMITTED"}
        if self.url.get_driver_name() == "psycopg":
            # Behind PgBouncer, a prepared statement outlives the client that created it.
            options["connect_args"]["prepare_threshold"] = None
        try:
            return sa.create_engine(self.url, poolclass=sa.NullPool, **options)
        except ImportError as error:
            raise InputError(
                f"The queue's database needs {error.name}. Install offab with its extra `postgres`."
            ) from None

    def _acquire_lock(self, connection: sa.Connection, lock_name: str) -> None:
        """Take an exclusive lock until the transaction ends. SQLite locks the whole file."""
        if self.file:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
        lock_id = sa.literal(zlib.crc32(f"offab {lock_name}".encode()), sa.BigInteger)
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock_id)))

    def _migrate(self, connection: sa.Connection) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "offab.queue:migrations")
        connection.rollback()
        with _ALEMBIC_LOCK:
            self._acquire_lock(connection, "schema")
            scripts = ScriptDirectory.from_config(config).walk_revisions()
            known_revisions = {script.revision for script in scripts}
            if (revision := _read_revision(connection)) and revision not in known_revisions:
                raise InputError(
                    f"The queue at {self} has revision {revision}, and this release reads "
                    f"revisions up to {REVISION}. Upgrade offab."
                )
            command.upgrade(config, "head")
            connection.commit()


def _read_revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
