"""Open a table as people save it.

A table may have any separator, a title above its header, a row of units below it, and empty rows.
"""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import charset_normalizer
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from sojourn.errors import InputError
from sojourn.simulation.traffic.traces.columns import given_roles
from sojourn.simulation.traffic.traces.units import UNITS

HEAD_BYTES, HEAD_LINES = 1 << 16, 60
SEPARATORS = ";\t|, "
_ALIGNED = "  "  # stands for any run of blanks
_NUMBER = re.compile(r"\s*[-+−]?\d*[.,]?\d+([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Table:
    names: list[str]  # empty where the file gives none
    batches: Iterator[pa.RecordBatch]  # with a column for each name
    decimal_mark: str = "."  # the one that goes with its separator
    frame_rate: float | None = None


def head_of(path: Path) -> bytes:
    """Return a file's first bytes, unpacked if its name says that it is compressed."""
    try:
        with pa.input_stream(str(path)) as file:
            return bytes(file.read(HEAD_BYTES))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def companions(path: Path) -> dict[str, Path]:
    """Return the files in which highD's family and GeoLife say more about this one."""
    found = {}
    if recording := re.fullmatch(r"(.*)tracks\.csv(\.gz|\.bz2)?", path.name):
        for kind in ("recordingMeta", "tracksMeta"):
            found[kind] = path.with_name(f"{recording[1]}{kind}.csv")
    if path.parent.name == "Trajectory":
        found["labels"] = path.parent.with_name("labels.txt")
    return {kind: file for kind, file in found.items() if file.is_file()}


def parquet_table(path: Path) -> Table:
    with damage_named(path):
        file = parquet.ParquetFile(path, page_checksum_verification=True)
    return Table(file.schema_arrow.names, file.iter_batches(use_threads=False))


@dataclass(frozen=True)
class Text:
    """A text file, and its first lines."""

    path: Path
    encoding: str
    head: list[str]

    @classmethod
    def of(cls, path: Path, head: bytes) -> Self:
        known = ["utf_8", "utf_16", "cp1252"]
        guess = charset_normalizer.from_bytes(head, cp_isolation=known).best()
        encoding = guess.encoding if guess else "cp1252"
        lines = re.split(r"\r\n|\r|\n", head.decode(encoding, "replace").lstrip("\ufeff"))
        return cls(path, encoding, lines[:HEAD_LINES])

    def lines(self, skip: int = 0) -> Iterator[str]:
        encoding = self.encoding.replace("utf_8", "utf_8_sig")
        with io.TextIOWrapper(pa.input_stream(str(self.path)), encoding) as file:
            yield from itertools.islice(file, skip, None)

    def rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Yield the number, the separator and the cells of each way to split each first line."""
        text = "\n".join(self.head)
        is_aligned = re.search(r"(^|[ \t]) +\S| \t", text, re.MULTILINE) and '"' not in text
        for number, line in enumerate(self.head):
            for separator in SEPARATORS:
                separator = _ALIGNED if separator == " " and is_aligned else separator
                yield number, separator, _split(line, separator)

    def header(self, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
        worded = {number for number, line in enumerate(self.head) if re.search("[A-Za-z]", line)}
        rows = self.rows() if worded else ()
        return next((row for row in rows if row[0] in worded and is_header(row[2])), None)

    def below(self, number: int, separator: str, names: list[str]) -> Table:
        """Return the table under this header."""
        units = _split("".join(self.head[number + 1 : number + 2]), separator)
        if len(units) == len(names) and _are_units(units):
            return self.table(_with_units(names, units), separator, number + 2)
        return self.table(names, separator, number + 1)

    def fitted(self, given: str) -> Table:
        """Return the table from the first row that fits `traffic.columns`, with any header."""
        places = [given_roles(given)[axis] for axis in "xy"]
        rows = [row for row in self.rows() if len(row[2]) > given.count(",")]
        fits = [row for row in rows if all(_NUMBER.fullmatch(row[2][at]) for at in places)]
        if not fits:
            raise InputError(f"No row of {self.path} fits traffic.columns={given}.")
        # A line of a preamble may fit too, but stands alone and has another shape than the rows.
        usual = Counter((sep, len(cells)) for _, sep, cells in fits).most_common(1)[0][0]
        numbers = {number for number, _, _ in fits}
        start, separator, cells = next(
            row for row in fits if (row[1], len(row[2])) == usual or row[0] + 1 in numbers
        )
        above = [
            other
            for number, sep, other in rows
            if number < start and (sep, len(other)) == (separator, len(cells)) and other[places[0]]
        ]
        names = above[0] if above else [""] * len(cells)
        if len(above) > 1 and _are_units(above[-1]):
            names = _with_units(above[-2], above[-1])
        return self.table(names, separator, start)

    def table(self, names: list[str], separator: str, skip: int) -> Table:
        read = self._aligned if separator == _ALIGNED else self._separated
        return Table(names, read(separator, skip, len(names)), "," if separator == ";" else ".")

    def _separated(self, separator: str, skip: int, width: int) -> Iterator[pa.RecordBatch]:
        def unless_blank(row: arrow_csv.InvalidRow) -> str:
            return "error" if row.text.strip(SEPARATORS + "\x1a") else "skip"

        names = [str(index) for index in range(width)]
        yield from arrow_csv.open_csv(
            str(self.path),
            arrow_csv.ReadOptions(
                use_threads=False,
                skip_rows=skip,
                column_names=names,
                encoding=self.encoding.replace("utf_8", "utf8"),
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=unless_blank
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    def _aligned(self, _: str, skip: int, width: int) -> Iterator[pa.RecordBatch]:
        rows = (cells for line in self.lines(skip) if (cells := line.rstrip("\x1a").split()))
        while some := list(itertools.islice(rows, 20_000)):
            if odd := next((cells for cells in some if len(cells) != width), None):
                raise damaged(self.path, f"a row has {len(odd)} cells and not {width}: {odd}")
            yield batch_of(*zip(*some, strict=True))


def batch_of(*columns: object) -> pa.RecordBatch:
    names = [str(index) for index in range(len(columns))]
    return pa.record_batch([pa.array(column, pa.string()) for column in columns], names)


def _split(line: str, separator: str) -> list[str]:
    if separator == _ALIGNED:
        return re.sub(r"\s+(?=[(\[])", "", line).split()
    return next(csv.reader([line], delimiter=separator), [])


def _are_units(cells: list[str]) -> bool:
    is_unit = [cell.strip(" ()[]").lower() in UNITS for cell in cells]
    return sum(is_unit) >= 2 and not any(_NUMBER.fullmatch(cell) for cell in cells)


def _with_units(names: list[str], units: list[str]) -> list[str]:
    return [f"{name} ({unit.strip(' ()[]')})" for name, unit in zip(names, units, strict=True)]


@contextlib.contextmanager
def damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or "worker thread" in str(error):
            raise MemoryError from error
        raise damaged(path, error) from None


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is cut short or damaged: {str(cause)[:200]}")
