from importlib import import_module
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def everything(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("everything")


def test_every_benchmark_has_a_command(everything):
    scripts = {path.name for path in BENCHMARKS.glob("*.py") if "__main__" in path.read_text()}
    parts_of_others = {name for name in scripts if name.endswith("_job.py")} - {"whole_job.py"}
    listed = {command.split()[0] for command in everything.COMMANDS.values()}
    assert listed == scripts - parts_of_others - {"everything.py"} - {path.name for path in BENCHMARKS.glob("gpu*.py")}


def test_a_failure_stops_no_other_and_alone_is_run_again(everything, monkeypatch, tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(open(sys.argv[1]).read())")
    monkeypatch.setattr(everything, "HERE", tmp_path)
    monkeypatch.setattr(everything, "COMMANDS", {name: f"show.py {{data}}/{name}" for name in "ab"})
    data, out = tmp_path / "some data", tmp_path / "out"
    data.mkdir()
    (data / "b").write_text("first")
    with pytest.raises(SystemExit, match=r"Failed: a\."):
        everything.main(data, out, [])
    for name in "ab":
        (data / name).write_text("second")
    everything.main(data, out, [])
    assert {path.name: path.read_text() for path in out.iterdir()} == {"a.txt": "second\n", "b.txt": "first\n"}
