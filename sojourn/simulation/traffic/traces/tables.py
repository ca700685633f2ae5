"""Tables as people save them: any separator, a title above the header, empty rows."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.columns import Columns

HEAD_BYTES, HEAD_LINES = 1 << 16, 60
SEPARATORS = ";\t|, "
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NUMBER = re.compile(r"\s*[-+−]?\d*[.,]?\d+([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Table:
    columns: Columns
    batches: Iterator[pa.RecordBatch]  # of text, a column for each of the file's


def head_of(path: Path) -> bytes:
    """The first bytes, unpacked if the name says that they are packed."""
    try:
        with pa.input_stream(str(path)) as file:
            return bytes(file.read(HEAD_BYTES))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def open_table(path: Path, given: str = "") -> Table:
    head = head_of(path)
    if head.startswith(_WORKBOOKS):
        raise InputError(f"{path} is a workbook or an archive. Save its table as CSV.")
    try:
        return _parquet(path, given) if head.startswith(b"PAR1") else _text(path, head, given)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from None


def _parquet(path: Path, given: str) -> Table:
    file = parquet.ParquetFile(path, page_checksum_verification=True)
    names = file.schema_arrow.names
    columns = Columns.given(given, path) if given else Columns.named(names, path)
    if columns is None or max(columns.roles.values()) >= len(names):
        raise InputError(f"{path} has the columns {names}. Name them with traffic.columns.")
    return Table(columns, _checked(file.iter_batches(), path))


def _text(path: Path, head: bytes, given: str) -> Table:
    guess = charset_normalizer.from_bytes(head, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    encoding = guess.encoding if guess else "cp1252"
    lines = re.split(r"\r\n|\r|\n", head.decode(encoding, "replace").lstrip("\ufeff"))[:HEAD_LINES]
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator), [])
            columns = Columns.given(given, path) if given else Columns.named(cells, path)
            if columns and not given:
                return Table(columns, _rows(path, encoding, separator, number + 1, len(cells)))
            if columns and len(cells) > given.count(",") and _holds_position(cells, columns):
                return Table(columns, _rows(path, encoding, separator, number, len(cells)))
    if given:
        raise InputError(f"No row of {path} fits traffic.columns={given}.")
    raise InputError(
        f"{path} has no header that names x and y, or lon and lat, so its columns are unknown. "
        "Name them: --set traffic.columns=id,time,lon,lat"
    )


def _holds_position(cells: list[str], columns: Columns) -> bool:
    return all(_NUMBER.fullmatch(cells[columns.roles[axis]]) for axis in "xy")


def _rows(
    path: Path, encoding: str, separator: str, skip: int, width: int
) -> Iterator[pa.RecordBatch]:
    def unless_blank(row: arrow_csv.InvalidRow) -> str:
        return "error" if row.text.strip(SEPARATORS + "\x1a") else "skip"

    def batches() -> Iterator[pa.RecordBatch]:
        names = [str(index) for index in range(width)]
        yield from arrow_csv.open_csv(
            str(path),
            arrow_csv.ReadOptions(
                use_threads=False,
                skip_rows=skip,
                column_names=names,
                encoding=encoding.replace("utf_8", "utf8"),
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=unless_blank
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    return _checked(batches(), path)


def _checked(batches: Iterator[pa.RecordBatch], path: Path) -> Iterator[pa.RecordBatch]:
    try:
        yield from batches
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is cut short or damaged: {str(error)[:200]}")
