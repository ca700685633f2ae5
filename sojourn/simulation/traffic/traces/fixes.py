"""What every reader of traces delivers: a table `fixes` of id, t, x, y and nth, in DuckDB."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

MEMORY = "384MB"  # past this, DuckDB works on disk
BATCH_ROWS = 100_000

Fix = tuple[str, float, float, float]


@dataclass(frozen=True)
class Nature:
    degrees: bool | None  # None where only the values can tell
    simulated: bool  # then every position is true, and a missing step means absence
    continuous: bool = False  # then vehicles move straight between fixes, however far apart


@contextlib.contextmanager
def scratch_database(parent: Path | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    options: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": MEMORY,
        "threads": 2,
        "autoinstall_known_extensions": False,
    }
    with (
        tempfile.TemporaryDirectory(prefix="sojourn-", dir=parent) as folder,
        duckdb.connect(Path(folder, "fixes.db"), config=options) as database,
    ):
        database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield database


def load(database: duckdb.DuckDBPyConnection, table: str, batches: Iterable[pa.RecordBatch]) -> int:
    """Make the table, and return its number of rows."""
    rows, held, statement = 0, list[pa.RecordBatch](), f"CREATE TABLE {table} AS FROM batch"
    for batch in itertools.chain(batches, [None]):
        held += [] if batch is None else [batch]
        if held and (batch is None or len(held) > 100 or sum(map(len, held)) >= BATCH_ROWS):
            database.register("batch", pa.Table.from_batches(held)).execute(statement)
            rows, held = rows + sum(map(len, held)), []
            statement = f"INSERT INTO {table} FROM batch"
    return rows


def load_fixes(database: duckdb.DuckDBPyConnection, fixes: Iterable[Fix]) -> int:
    def batches(rest: Iterator[Fix]) -> Iterator[pa.RecordBatch]:
        while some := list(itertools.islice(rest, BATCH_ROWS)):
            names, *numbers = zip(*some, strict=True)
            columns = [pa.array(names, pa.string()), *(pa.array(n, pa.float64()) for n in numbers)]
            yield pa.record_batch(columns, ["id", "t", "x", "y"])

    if rows := load(database, "raw", batches(iter(fixes))):
        database.execute("CREATE VIEW fixes AS SELECT *, rowid nth FROM raw")
    return rows
