"""Open a table as people save it, and find out which column holds what.

A table may have any separator, a title above its header, and empty rows.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import charset_normalizer
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from sojourn.errors import InputError

_NAMES = {
    "time": "timesteptime timestamp datetime time t timestep ts utc epoch unixtime gpstime "
    "recordedat seconds simtime frametime",
    "date": "date day",
    "lon": "lon lng long longitude",
    "lat": "lat latitude",
    "x": "x posx xpos xcoord positionx xposition easting localx",
    "y": "y posy ypos ycoord positiony yposition northing localy",
    "lane": "lane",
    "edge": "edge",
}
_ID_NAMES = {"vehicle", "veh", "car", "taxi", "track", "trip", "plate", "name", "node", "bus"}
_OTHER_ID = re.compile("lane|edge|frame|road|link|type|class|route|valid|grid")

HEAD_BYTES, HEAD_LINES = 1 << 16, 60
SEPARATORS = ";\t|, "
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NUMBER = re.compile(r"\s*[-+−]?\d*[.,]?\d+([eE][-+]?\d+)?\s*")


def plain(name: str) -> str:
    """Strip a column's name of case, separators, its unit and the prefix that SUMO gives it."""
    name = re.sub(r"[(\[].*|[_ ](s|sec|ms|m|deg|utc)$", "", name.strip().lower())
    return re.sub(r"^(vehicle|person|gps)_(?=[xy]$|lane$|edge$|lat|lon)|[\W_]", "", name)


@dataclass(frozen=True)
class Columns:
    """Which column of a table, by index, holds what."""

    roles: dict[str, int]  # of `x`, `y` and whichever of `time`, `date`, `lane`, `edge` there are
    ids: dict[str, int]  # that might name the vehicle
    degrees: bool | None  # None where the names do not say
    simulated: bool  # by SUMO

    @classmethod
    def named(cls, names: list[str], path: Path) -> Self | None:
        """Recognise the columns by their names. Return None if they include no position."""
        keys = [plain(name) for name in names]
        roles = {}
        for role, known in _NAMES.items():
            if key := next((key for key in known.split() if key in keys), None):
                roles[role] = keys.index(key)
                if keys.count(key) > 1:
                    raise InputError(f"{path} has two columns called {names[roles[role]]!r}.")
        if degrees := {"lon", "lat"} <= roles.keys():
            roles["x"], roles["y"] = roles["lon"], roles["lat"]
        if not {"x", "y"} <= roles.keys():
            return None
        if "time" not in roles and "date" in roles:
            roles["time"] = roles.pop("date")
        ids = {
            name.strip(): index
            for index, (name, key) in enumerate(zip(names, keys, strict=True))
            if key in _ID_NAMES or (key.endswith("id") and not _OTHER_ID.search(key))
        }
        return cls(roles, ids, degrees or None, "timesteptime" in keys)

    @classmethod
    def given(cls, text: str, path: Path) -> Self:
        names = [name.strip().lower() for name in text.split(",")]
        columns = cls.named(["" if name == "-" else name for name in names], path)
        if columns is None or not {"-", "id", *_NAMES} >= set(names):
            raise InputError(
                f"traffic.columns is {text!r}. It takes id, time, date, and lon and lat or x and "
                "y, in the file's order; - skips a column."
            )
        return columns


@dataclass(frozen=True)
class Table:
    columns: Columns
    batches: Iterator[pa.RecordBatch]  # of text, a column for each of the file's


def head_of(path: Path) -> bytes:
    """Return a file's first bytes, unpacked if its name says that it is compressed."""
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
