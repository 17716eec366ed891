"""A feature whose extra is missing gives the command that installs it, as install.md says."""

import re
import sys

import pytest

import curate
from curate import CurateError, Pipeline, read
from docs.pages import EXTRAS


def _spreadsheet(folder):
    import xlsxwriter

    with xlsxwriter.Workbook(folder / "rows.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, ["text", "A row."])
    Pipeline(read(folder / "rows.xlsx")).collect()


def _data_set(folder):
    (folder / "train.jsonl").write_text('{"text": "A row."}\n')
    Pipeline(read(folder, format="hub")).collect()


def _cluster(folder):
    Pipeline(["A row."]).run(folder / "out", executor=curate.RayExecutor())


def _signature(_):
    hasher = curate.MinHasher()
    hasher.to_datasketch(hasher.signature("A row."))


@pytest.mark.parametrize(
    ("extra", "module", "use"),
    [
        ("xlsx", "openpyxl", _spreadsheet),
        ("datasets", "datasets", _data_set),
        ("ray", "ray", _cluster),
        ("datasketch", "datasketch", _signature),
        ("extract", "trafilatura", lambda _: curate.MainContentExtractor()),
    ],
)
def test_a_missing_extra_gives_its_command(extra, module, use, tmp_path, monkeypatch):
    assert any(requirement.startswith(module) for requirement in EXTRAS[extra])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CurateError, match=re.escape(f"pip install '.[{extra}]'")):
        use(tmp_path)
