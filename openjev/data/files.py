"""Opening the files that users give, and writing files without putting the earlier ones at risk."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from ..questions_openjev import naming, parse_json

StrPath: TypeAlias = str | os.PathLike[str]

ENCODING = "utf-8-sig"  # UTF-8, with or without a byte-order mark


def format_of(path: StrPath) -> str:
    """The suffix that tells a file's format: ".jsonl" for "rows.JSONL.gz"."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def is_gzipped(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".gz"


@contextmanager
def open_text(path: StrPath, encoding: str | None = None) -> Iterator[IO[str]]:
    """Read a file, gzipped or not; "-" is standard input. Every line ending arrives as a line feed.

    Data has the `encoding` that the user named. Questions and settings have none, and are always UTF-8.
    """
    remedy = ", or name its encoding, as in --encoding cp1252 or --encoding utf-16" if encoding else ""
    try:
        encoding = ENCODING if not encoding or codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; use one such as utf-8, cp1252 or utf-16") from None
    try:
        if path == "-":
            yield io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding)
        else:
            with (gzip.open if is_gzipped(path) else open)(path, "rt", encoding=encoding) as file:
                yield file
    except UnicodeError:
        raise ValueError(f"{path} is not {encoding.removesuffix('-sig')} text; save it as UTF-8{remedy}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}); fetch or compress it again") from None


def read_json(path: StrPath, encoding: str | None = None) -> Any:
    with open_text(path, encoding) as file, naming("standard input" if path == "-" else str(path)):
        return parse_json(file.read())


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Give a temporary path to write a file to. It replaces `path` on success; on failure `path` is untouched."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file to write")
    if Path(path).exists() and not Path(path).is_file():  # A device or a pipe is written to, not replaced.
        yield Path(path)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".openjev-", dir=target.parent) as folder:
        temporary = Path(folder, Path(path).name)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


@contextmanager
def write_text(path: StrPath) -> Iterator[IO[str]]:
    """`atomic_write` for UTF-8 text, gzipped if the name says so."""
    opener = gzip.open if is_gzipped(path) else open
    with (
        atomic_write(path) as temporary,
        opener(temporary, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def write_json(path: StrPath, content: Any) -> None:
    with write_text(path) as file:
        file.write(json.dumps(content, indent=2) + "\n")
