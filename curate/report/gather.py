"""Adds up what a run's tasks observed, and fetches the texts that the samples are compared with."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from curate.buffers import to_arrow, to_numpy
from curate.engine.plan import READ, WRITE
from curate.engine.run import Run
from curate.engine.spill import read_batches
from curate.redaction import scrubbed
from curate.report.observed import BETWEEN_LABELS, FILE, Observed, as_text
from curate.schema import LINE, SOURCE, TOKEN_COLUMNS, is_list
from curate.stage import CorpusStage

_LOOK_UPS = 64
_TOKENS_SHOWN = 1200


@dataclass(frozen=True)
class Findings:
    """An example also has the text of its twin or benchmark item as `other`, where that could be found."""

    stages: dict[str, Observed]
    decoded: list[tuple[str, list[tuple[str, bool | None]]]]  # For each column, runs of text and if they are targets.


def gather(run: Run) -> Findings:
    stages = {name: Observed() for name in (READ, *(step.name for step in run.steps), WRITE)}
    for done in run.done:
        for name, notes in json.loads((done.folder / FILE).read_bytes()).items():
            stages[name].merge(notes)
    for step in run.steps:
        examples = [example for drawn in stages[step.name].examples.values() for example in drawn]
        details = [json.loads(example["detail"]) for example in examples]
        twins = [(detail.get("twin_source"), detail.get("twin_line")) for detail in details]
        texts = _texts_of([twin for twin in twins if isinstance(twin[1], int)], run, step.name)
        for example, detail, twin in zip(examples, details, twins, strict=True):
            example["other"] = step.stage.benchmark_text(detail) if "benchmark" in detail else texts.get(twin)
        for reason, drawn in stages[step.name].examples.items():
            for example in drawn if reason.endswith("_in_index") else ():  # A row of this run may have its origin.
                example["other"] = None
        if (decision := run.decisions.get(step.name)) is not None:
            stages[step.name].seconds += decision.seconds
        if isinstance(step.stage, CorpusStage) and stages[step.name].classes:
            _name_classes(stages[step.name], step.stage.class_columns, run)
    for observed in stages.values():
        _scrub_examples(observed, run)
    return Findings(stages, _decoded(run))


def _texts_of(origins: list[tuple[str, int]], run: Run, stage: str) -> dict[tuple[str, int], str]:
    """From the rows that waited for the stage's decision."""
    if not origins or stage not in run.decisions:
        return {}
    files = list(dict.fromkeys(path for task in run.decisions[stage].tasks for path in task.rows.paths))
    step = -(-len(files) // min(_LOOK_UPS, run.scheduler.executor.workers))
    shares = [files[start : start + step] for start in range(0, len(files), step)]
    found = run.scheduler.executor.map(partial(_look_up, set(origins)), shares, runs_python=False)
    return {origin: text for texts in reversed(list(found)) for origin, text in texts.items()}


def _look_up(origins: set[tuple[str, int]], files: Sequence[Path]) -> dict[tuple[str, int], str]:
    texts: dict[tuple[str, int], str] = {}
    for batch in (batch for file in files for batch in read_batches(file) if not is_list(batch.column(LINE).type)):
        lines = to_numpy(batch.column(LINE))
        for row in np.flatnonzero(np.isin(lines, [line for _, line in origins])).tolist():
            if (origin := (batch.column(SOURCE)[row].as_py(), int(lines[row]))) in origins and origin not in texts:
                texts[origin] = as_text(batch[row : row + 1])
    return texts


def _scrub_examples(observed: Observed, run: Run) -> None:
    """These were taken from rows that had not been redacted yet, or never were."""
    places = [
        (e, key) for drawn in observed.examples.values() for e in drawn for key in ("text", "other") if e.get(key)
    ]
    if places and run.redactors:
        clean = scrubbed(run.redactors, to_arrow([example[key] for example, key in places]))
        for (example, key), text in zip(places, clean.to_pylist(), strict=True):
            example[key] = text


def _name_classes(observed: Observed, columns: Sequence[str], run: Run) -> None:
    """Each label is scrubbed after its column's name, which may be all that shows it to be personal."""
    classes, observed.classes = observed.classes, Counter()
    labels = [label.split(BETWEEN_LABELS, len(columns) - 1) for label, _ in classes]
    texts = [f"{name.replace(':', ' ')}: {part}" for parts in labels for name, part in zip(columns, parts, strict=True)]
    clean = (text.partition(": ")[2] for text in scrubbed(run.redactors, to_arrow(texts)).to_pylist())
    for (_, split), count in classes.items():
        observed.classes[", ".join(islice(clean, len(columns))), split] += count


def _decoded(run: Run) -> list[tuple[str, list[tuple[str, bool | None]]]]:
    """The first row written. None marks where a pack's next sequence starts."""
    spell = next((step.stage._spell_ids for step in reversed(run.steps) if hasattr(step.stage, "_spell_ids")), None)
    if spell is None or not (parts := run.entries("parts")):
        return []
    [row] = run.scheduler.executor.map(_first_tokens, [parts[0]["path"]], runs_python=False)
    decoded = []
    for name in (name for name in TOKEN_COLUMNS if row.get(name)):
        ids = row[name][:_TOKENS_SHOWN]
        given = row.get("loss_mask") if name == "input_ids" else None
        mask = (given or [name != "prompt_ids"] * len(ids))[: len(ids)]
        starts = set(np.cumsum(row.get("seq_lens") or [0]).tolist())
        cuts = [0, *(at for at in range(1, len(mask)) if mask[at] != mask[at - 1] or at in starts), len(ids)]
        runs: list[tuple[str, bool | None]] = []
        for start, stop in pairwise(cuts):
            runs += [("", None)] * (start > 0 and start in starts) + [(spell(ids[start:stop]), mask[start])]
        decoded.append((name, runs))
    return decoded


def _first_tokens(part: Path) -> dict[str, Any]:
    with pq.ParquetFile(part) as file:
        names = [name for name in (*TOKEN_COLUMNS, "loss_mask", "seq_lens") if name in file.schema_arrow.names]
        return next(file.iter_batches(1, columns=names, use_threads=False)).to_pylist()[0] if names else {}
