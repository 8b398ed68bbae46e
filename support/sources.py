"""From a source's name to its files: a file, a folder or a Hub set. No torch."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from support import toy
from support.console import first_line, or_exit
from support.files import cache_folder, digest, locked, read_sealed, write_sealed
from support.formats import SUFFIXES, Record, file_records, of_split, suffix

REVISIONS = {
    "open-r1/OpenR1-Math-220k": "e4e141ec9dea9f8326f4d347be56105859b2bd68",
    "TIGER-Lab/MMLU-Pro": "b189ec765aa7ed75c8acfea42df31fdae71f97be",
    "AI-MO/aimo-validation-amc": "69d78a4a2c840e82d69af6bc742bda09005f6316",
    "math-ai/aime25": "563bb8404243c5f09de6ec262f2db674fe5bce9b",
}
NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "metadata.json", "readme.txt", "license.txt")


def records(source: str, split: str, header: tuple[str, ...]) -> Iterator[Record]:
    """Reads a file, a folder, a Hub id (owner/name[:config[:split]]) or builtin:easy|hard[:split]."""
    if source.startswith("builtin:"):
        yield from toy.records(*(source.split(":")[1:] + [split])[:2])
        return
    paths = files(source, split)
    count = 0
    for path in paths:
        is_shard = suffix(path) in (".parquet", ".arrow")  # their rows are numbered through, as on the Hub
        for place, record in file_records(path, split, header):
            count += 1
            place = count if is_shard else place if len(paths) == 1 else f"{path.name}:{place}"
            yield place, record


def files(source: str, split: str) -> list[Path]:
    if source.startswith("builtin:"):
        return []
    name = source.split(":")[0]
    if found := local_files(source, split):
        return found
    if Path(name).is_dir():
        sys.exit(f"{source} holds no data file. These are read: {', '.join(SUFFIXES)}.")
    if suffix(Path(name)) in (*SUFFIXES, ".xls") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        sys.exit(f"{source}: no such file or folder, and not a Hub id (owner/name).")
    return hub_files(source, split)


def local_files(source: str, split: str) -> list[Path]:
    """One split's files, or none if the source is not on this machine."""
    if Path(source).is_file():
        return [Path(source)]
    name, _, chosen, *_ = *source.split(":"), "", ""
    folder = Path(name)
    if source.startswith("builtin:") or not folder.is_dir():
        return []
    with or_exit(f"{source} cannot be loaded as a data set"):
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():  # from save_to_disk
            import datasets

            saved = datasets.load_from_disk(name)
            saved = saved[pick(source, split, list(saved))] if isinstance(saved, dict) else saved
            return [Path(file["filename"]) for file in saved.cache_files]
        card = (folder / "README.md").read_bytes() if (folder / "README.md").exists() else b""
        if re.search(rb"(?m)^configs:", card):  # a copy of a Hub repository, whose card names each split's files
            return resolve(source, split)
    paths = {str(path.relative_to(folder)): path for path in data_files(folder)}
    return [paths[each] for each in of_split(source, list(paths), chosen or split, exact=bool(chosen))]


def data_files(folder: Path) -> list[Path]:
    """All that could be data, in any subfolder that is not hidden and not an --out."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$")) or path.name.lower() in NOT_DATA:
            continue
        if path.is_dir():
            found += [] if (path / ".lock").exists() else data_files(path)
        elif suffix(path) in SUFFIXES:
            found.append(path)
    return [path for path in found if suffix(path) != ".txt"] or found  # beside other data, .txt is notes or a log


def folder_summary(source: str, split: str) -> str:
    """Which of a folder's files are read, and which are not."""

    def listed(paths: list[Path]) -> str:
        return ", ".join(path.name for path in paths[:5]) + f" and {len(paths) - 5} more" * (len(paths) > 5)

    if not Path(source).is_dir():
        return ""
    used = local_files(source, split)
    read = {path.resolve() for path in used}
    others = sorted({*data_files(Path(source)), *filter(Path.is_file, Path(source).glob("[!.]*"))})
    unused = [path for path in others if path.resolve() not in read and path.name != "README.md"]
    return f"files used: {listed(used)}" + f"; not used: {listed(unused)}" * bool(unused)


def pick(source: str, split: str, splits: list[str]) -> str:
    chosen = [*source.split(":"), "", ""][2] or (split if len(splits) > 1 else splits[0])
    return chosen if chosen in splits else sys.exit(f"{source}: its splits are {', '.join(splits)}.")


def resolve(source: str, split: str) -> list[Path]:
    """Has `datasets` find and download one split's files. It would guess types if it read them, and turn 007 into 7."""
    import datasets

    name, config, *_ = *source.split(":"), ""
    config = config or ("main" if name == "openai/gsm8k" else "")
    splits = datasets.load_dataset_builder(name, config or None, revision=REVISIONS.get(name)).config.data_files
    return list(map(Path, datasets.DownloadManager().download(list(splits[pick(source, split, list(splits))]))))


def hub_files(source: str, split: str) -> list[Path]:
    """Only the Hub knows which files make a split, so its last answer is kept for use with no network."""
    known = cache_folder() / f"hub-{digest([source, split])}.json"
    try:
        paths = resolve(source, split)
    except Exception as error:
        paths = list(map(Path, (read_sealed(known) or {"files": []})["files"]))
        if not paths or not all(map(Path.exists, paths)):
            sys.exit(f"{source} is not a local file, and cannot be loaded as a data set: {first_line(error)}")
    else:
        with locked(known.with_suffix(".lock")):
            write_sealed(known, {"files": list(map(str, paths))})
    return paths
