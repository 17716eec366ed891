"""A live pipeline runs once, into a temporary folder.

A shuffle over the whole split, an exact count of steps and a second epoch all need its rows again, and stages that
call a model might not give the same ones.
"""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from curate.engine.work import MEMO
from curate.io.destination import Destination, user_cache
from curate.io.source import Source
from curate.pipeline import Pipeline, _work_root


class TemporaryOutput:
    """Removed when the pipeline and all that read it are gone. A copy in another process removes nothing."""

    def __init__(self, pipeline: Pipeline, inputs: list[dict[str, Any]]) -> None:
        root = Path(tempfile.mkdtemp(prefix="curate-train-"))
        weakref.finalize(self, _remove, root, os.getpid())
        self.path, self.inputs = str(root / "out"), inputs
        if pipeline._is_costly() and not pipeline._redacts():  # What it pays for must serve other ranks and restarts.
            (kept := user_cache() / MEMO).mkdir(0o700, parents=True, exist_ok=True)
            (work := _work_root(Destination(self.path), root / "work", redacts=False)).mkdir(parents=True)
            (work / MEMO).symlink_to(kept)
        pipeline.run(self.path, work_dir=root / "work", summary=False)
        shutil.rmtree(root / "work", ignore_errors=True)


_OUTPUTS: weakref.WeakKeyDictionary[Pipeline | Source, TemporaryOutput] = weakref.WeakKeyDictionary()


def output_of(data: Pipeline | Source) -> TemporaryOutput:
    """The pipeline runs again only if its input files have changed."""
    pipeline = data if isinstance(data, Pipeline) else Pipeline(data)
    inputs = pipeline.source.as_it_is_now().describe()
    if data not in _OUTPUTS or _OUTPUTS[data].inputs != inputs:
        _OUTPUTS[data] = TemporaryOutput(pipeline, inputs)
    return _OUTPUTS[data]


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(root, ignore_errors=True)
