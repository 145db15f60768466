"""The parts of COCO's JSON that box evaluation reads. Other fields are skipped."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

# Ids that went through a float array come as 1.0, which equals 1.
Id = int | float | str


class Located(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]


class Annotation(Located, gc=False):
    area: float | None = None
    iscrowd: bool | float | None = None


class Result(Located, gc=False):
    score: float


class Image(Struct, gc=False):
    id: Id


class Category(Struct):
    id: Id
    name: Id | None = None


class Dataset(Struct):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]


_SWAPPED = "The ground truth comes first, then the results: are the arguments swapped?"
_HINTS = {
    r"got `array`$|field `images`$|field `score`.*annotations\[0\]`$": _SWAPPED,
    r"field `annotations`$": "A file is one dataset or one list of results, and not JSON Lines.",
    r"\.bbox|`bbox`": "A bbox is four numbers: [x, y, width, height].",
}


def read_dataset(path: Path) -> Dataset:
    return _decode(path, Dataset)


def read_results(path: Path, visit: Callable[[Result], None]) -> tuple[int, str]:
    """Returns the number of detections, and where in the file their list is.

    `visit` gets each as it is parsed. It may delete the fields, so that their memory is reused.
    """
    row: Any = msgspec.defstruct("Result", [], bases=(Result,), namespace={"__post_init__": visit})
    dataset = msgspec.defstruct("ResultDataset", [("annotations", list[row])])
    rows = _decode(path, list[row] | dataset)
    return (len(rows), "$") if isinstance(rows, list) else (len(rows.annotations), "$.annotations")


def _decode(path: Path, schema: Any) -> Any:
    data = path.read_bytes()
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, str(error)))
        raise ValueError(f"{path}: {error}. {next(hints, '')}".rstrip()) from None
    except msgspec.DecodeError as error:
        raise ValueError(f"{path}: not valid JSON: {error}{_entry_at(error, data)}") from None
    except (UnicodeError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None


def _entry_at(error: Exception, data: bytes) -> str:
    """Quotes the entry, as a byte's number means little. Python's json writes NaN, for one."""
    if not (byte := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    at = int(byte[1])
    start = max(data.rfind(b"{", 0, at), at - 120, 0)
    return f" in `{' '.join(data[start : at + 12].decode(errors='ignore').split())}`"
