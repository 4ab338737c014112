"""Files of records: JSON Lines, JSON and Parquet. Only the records that are wanted are parsed."""

import codecs
import io
import json
import random
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nybble._core import Error

_STARTS_AS_JSON = re.compile(rb'[\s\[]*\{\s*"[^"\n]*"\s*:')
_FIRST_DRAW = 64


class Records(NamedTuple):
    total: int
    take: Callable[[list[int]], list[tuple[str, Any]]]  # By their indices. Each comes with its place.

    @staticmethod
    def of(items: Sequence[Any]) -> "Records":
        whole = [items] if is_conversation(items) else items
        return Records(len(whole), lambda indices: [(f"record {i + 1}", whole[i]) for i in indices])

    def shuffled(self, seed: int) -> Iterator[tuple[str, Any]]:
        order = array("q", range(self.total))
        random.Random(seed).shuffle(order)
        first = 0
        while first < self.total:  # Each draw from a Parquet file may have to read all of it.
            end = 4 * first + _FIRST_DRAW
            yield from self.take(order[first:end].tolist())
            first = end


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def records_in(file: io.BufferedReader) -> Records | None:
    """None for a plain text, of which nothing has then been consumed."""
    start = file.peek().removeprefix(codecs.BOM_UTF8)
    if start.startswith(b"PAR1"):
        return _parquet(file)
    if _STARTS_AS_JSON.match(start) or str(file.name).lower().endswith((".json", ".jsonl", ".ndjson")):
        return _json(file if file.seekable() else io.BytesIO(file.read()))
    return None


def _parsed(data: bytes, first_line: int = 1) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        line, found = first_line + error.lineno - 1, error.doc[error.pos : error.pos + 20]
        raise Error(
            f"line {line}, column {error.colno}: expected JSON, found {found!r}: {error.msg}"
        ) from None
    except RecursionError:
        raise Error(f"line {first_line}: expected JSON that is less deeply nested") from None


def _json(file: io.BufferedIOBase) -> Records:
    offsets, numbers, offset = array("q"), array("q"), 0
    for number, line in enumerate(file, 1):
        if line.removeprefix(codecs.BOM_UTF8).strip():
            offsets.append(offset)
            numbers.append(number)
        offset += len(line)

    def record(index: int) -> tuple[str, Any]:
        file.seek(offsets[index])
        return f"line {numbers[index]}", _parsed(file.readline().rstrip(), numbers[index])

    def is_one_value_a_line() -> bool:
        try:
            return len(offsets) > 1 and bool(record(0))
        except Error:
            return False

    if not offsets or is_one_value_a_line():
        return Records(len(offsets), lambda indices: [record(index) for index in indices])
    file.seek(0)
    whole = _parsed(file.read())
    return Records.of(whole if isinstance(whole, list) else [whole])


def _parquet(file: io.BufferedReader) -> Records:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise Error("a Parquet file needs `pip install nybble[data]`") from None

    def take(indices: list[int]) -> list[tuple[str, Any]]:
        found: dict[int, Any] = {}
        waiting, first = sorted(indices, reverse=True), 0
        for group in range(table.num_row_groups):
            end, rows = first + table.metadata.row_group(group).num_rows, []
            while waiting and waiting[-1] < end:
                rows.append(waiting.pop())
            if rows:
                taken = table.read_row_group(group).take([row - first for row in rows])
                found |= zip(rows, taken.to_pylist(), strict=True)
            first = end
        return [(f"row {index + 1}", found[index]) for index in indices]

    try:
        table = parquet.ParquetFile(file)
    except pyarrow.ArrowException as error:
        raise Error(f"expected a whole Parquet file: {error}") from None
    return Records(table.metadata.num_rows, take)
