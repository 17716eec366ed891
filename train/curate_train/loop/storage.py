"""Nested state as a folder of JSON and safetensors files, which appears whole or not at all. Nothing is pickled."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from curate.errors import InputError, SettingError
from curate_train.loop import ranks

# Version 2 has shards. A checkpoint without any is written as version 1.
FORMAT_VERSION = 2
INDEX = "checkpoint.json"
PARTIAL = ".partial-"


class Damaged(InputError):
    """A file of the folder is missing, or is not as it was written."""


def write_state(folder: Path, summary: Mapping[str, Any], common: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """`summary` can be read back by itself. Each part becomes NAME.json, with its tensors in NAME.safetensors.

    Every process calls it, and writes its `own` parts. The first also writes those that are `common`.
    """
    draft = folder.with_name(PARTIAL + folder.name)

    def begin() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def finish() -> None:
        hashes = dict(sorted(item for files in written for item in files.items()))
        index = {"format_version": FORMAT_VERSION if own else 1, **summary, "files": hashes}
        (draft / INDEX).write_text(json.dumps(index, indent=2))
        _flush(draft / INDEX)
        _flush(draft)
        remove_state(folder)
        draft.rename(folder)
        _flush(folder.parent)

    try:
        ranks.on_first(begin)
        written = ranks.on_each(lambda: _write_parts(draft, {**common, **own} if ranks.is_first() else own))
        ranks.on_first(finish)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _write_parts(draft: Path, parts: Mapping[str, Any]) -> dict[str, str]:
    paths = []
    for name, part in parts.items():
        tensors: dict[str, Tensor] = {}
        paths.append(draft / f"{name}.json")
        paths[-1].write_text(json.dumps(_encode(part, tensors, name)))
        if tensors:
            paths.append(draft / f"{name}.safetensors")
            save_file(tensors, paths[-1])
    for path in paths:
        _flush(path)
    return {path.name: _sha256(path) for path in paths}


def remove_state(folder: Path) -> None:
    """By way of a rename, so that a kill leaves no half of it under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f"{PARTIAL}old-{folder.name}")))


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary: dict[str, Any] = json.loads((folder / INDEX).read_text())
        newer, _ = summary["format_version"] > FORMAT_VERSION, summary["files"].keys()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{folder / INDEX} cannot be read ({error})") from error
    if newer:
        raise InputError(f"{folder} was written by a newer version of curate. Upgrade to continue from it.")
    return summary


def read_state(folder: Path) -> dict[str, Any]:
    """The parts, once every file's hash has been checked. The processes share that work."""

    def check() -> None:
        for name, expected in list(read_summary(folder)["files"].items())[ranks.process() :: ranks.processes()]:
            if not (folder / name).is_file() or _sha256(folder / name) != expected:
                raise Damaged(f"{folder / name} is missing or is not as it was written")

    ranks.on_each(check)
    hashes = read_summary(folder)["files"]
    parts = {}
    for name in (name.removesuffix(".json") for name in hashes if name.endswith(".json")):
        tensors = load_file(folder / f"{name}.safetensors") if f"{name}.safetensors" in hashes else {}
        parts[name] = _decode(json.loads((folder / f"{name}.json").read_text()), tensors)
    return parts


def _encode(value: Any, tensors: dict[str, Tensor], path: str) -> Any:
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        held = value.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory.
        shares = any(held.data_ptr() == other.data_ptr() for other in tensors.values()) or held.storage_offset()
        tensors[path] = held.clone() if shares else held
        return {"$tensor": path}
    if isinstance(value, Mapping):
        items = {key: _encode(item, tensors, f"{path}/{key}") for key, item in value.items()}
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in items)
        return items if is_plain else {"$items": [[_encode(key, tensors, path), item] for key, item in items.items()]}
    if isinstance(value, list | tuple):
        listed = [_encode(item, tensors, f"{path}/{place}") for place, item in enumerate(value)]
        return listed if isinstance(value, list) else {"$tuple": listed}
    if value is None or isinstance(value, str | int | float):
        return value
    raise SettingError(
        f"{path} is a {type(value).__name__}. A checkpoint holds tensors, numbers, text, lists and dicts."
    )


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"$tensor": path}:
            return tensors[path]
        case {"$tuple": listed}:
            return tuple(_decode(listed, tensors))
        case {"$items": pairs}:
            return dict(_decode(pairs, tensors))
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
