"""The store of what a node must never forget: its keys, its ledger and its opened batches."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, Self

from sojourn.errors import RefusedError

FORMAT = 1
LOCK_TIMEOUT_S = 30.0


class Entries(Protocol):
    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, value: bytes, /) -> None: ...


class Vault(Protocol):
    durable: bool

    def transaction(self) -> AbstractContextManager[Entries]:
        """Lock the entries for a block, and store them if it ends without an error."""


class MemoryVault:
    """A simulated node's vault, kept in a mapping that the simulator carries."""

    durable = False

    def __init__(self, entries: MutableMapping[str, Any] | None = None) -> None:
        self._entries = {} if entries is None else entries

    def transaction(self) -> AbstractContextManager[Entries]:
        return contextlib.nullcontext(self._entries)


class FileVault:
    """A vault in a SQLite file. Opening never creates it, since that would renew the budget."""

    durable = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    @classmethod
    def create(cls, path: str | os.PathLike[str]) -> Self:
        """Make an empty vault. Raises FileExistsError rather than replace one."""
        Path(path).touch(0o600, exist_ok=False)
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
            database.execute(f"PRAGMA user_version = {FORMAT}")
        return cls(path)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Entries]:
        address = f"{self.path.as_uri()}?mode=rw"
        try:
            database = sqlite3.connect(
                address, timeout=LOCK_TIMEOUT_S, isolation_level=None, uri=True
            )
            with contextlib.closing(database):
                database.execute("PRAGMA synchronous = EXTRA")  # a power cut must refund nothing
                database.execute("BEGIN IMMEDIATE")
                if database.execute("PRAGMA user_version").fetchone() != (FORMAT,):
                    raise RefusedError("the node's vault has a format that it cannot read")
                yield _Table(database)
                database.execute("COMMIT")
        except sqlite3.Error:
            raise RefusedError("the node's vault is missing, or cannot be written") from None


class _Table:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, key: str, /) -> bytes | None:
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def __setitem__(self, key: str, value: bytes, /) -> None:
        self._database.execute("REPLACE INTO entries VALUES (?, ?)", [key, value])
