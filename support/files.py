"""Hashes, atomic writes, locks and JSON Lines. No torch."""

import ast
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TextIO

Json = dict[str, Any]  # a JSON object
ROOT = Path(__file__).resolve().parent.parent


def digest(parts: Iterable[str | Path]) -> str:
    """A hash of strings, and of the contents of files and folders."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            sha.update(part.encode(errors="surrogatepass") + b"\0")
            continue
        for path in filter(Path.is_file, [part, *sorted(part.rglob("*"))]):
            with open(path, "rb") as file:
                hashlib.file_digest(file, lambda: sha)
    return sha.hexdigest()[:16]


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Each file's hash. A missing file has that of an empty one."""
    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(lambda name: (name, digest([folder / name])), names))


def damaged(folder: Path, expected: dict[str, str]) -> Path | None:
    """The first file that no longer has its hash."""
    return next((folder / name for name, found in checksums(folder, expected).items() if found != expected[name]), None)


def imported_files(script: Path) -> Iterator[Path]:
    """The files that a script imports from the checkout or from its own folder."""
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            for name in (package, *(f"{package}.{alias.name}" for alias in node.names)):
                relative = name.strip(".").replace(".", "/") + ".py"
                yield from filter(Path.is_file, (ROOT / relative, script.parent / relative))


@cache
def scanned(script: Path, written: int) -> tuple[str, list[Path]]:
    return digest([script]), list(imported_files(script))


def source_hash(*scripts: str) -> str:
    """A hash of those that are files, and of all that they import, near or far. Where they lie does not matter."""
    found: dict[Path, str] = {}
    waiting = [Path(script).resolve() for script in scripts if script.endswith(".py")]
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found[path], imported = scanned(path, path.stat().st_mtime_ns)
            waiting += imported
    return digest(sorted(found.values()))


def cache_folder() -> Path:
    folder = Path(os.environ.get("SLS_CACHE") or Path.home() / ".cache" / "sls")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def flush(path: Path) -> None:
    """Forces a file, or a folder's list of files, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def seal(folder: Path, names: list[str]) -> dict[str, str]:
    """Forces new files onto the disk, and hashes them meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(checksums, folder, names)
        for name in (*names, "."):
            flush(folder / name)
        return hashing.result()


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """What is written replaces the file all at once, or not at all."""
    staged = path.with_name(f"{path.name}.partial")
    with open(staged, "w", encoding="utf-8") as file:
        yield file
    flush(staged)
    staged.replace(path)
    flush(path.parent)


def write(path: Path, content: str) -> None:
    with replacing(path) as file:
        file.write(content)


def write_sealed(path: Path, content: Json) -> None:
    """JSON that carries its own hash. Dataclasses are written as objects."""
    text = json.dumps(content, default=vars)
    write(path, f'{text[:-1]}, "checksum": "{digest([text])}"}}')


def read_sealed(path: Path) -> Json | None:
    """None if the file is missing or damaged."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return content if content.pop("checksum", None) == digest([json.dumps(content)]) else None


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock, which a kill releases too. If another holds it, waits or raises BlockingIOError."""
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def json_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_lines(path: Path) -> Iterator[Json]:
    """Every whole line: a live run may be half-way through writing the last."""
    with open(path, encoding="utf-8") as file:
        yield from (json.loads(line) for line in file if line.endswith("\n"))
