"""Replacing an output, on a disk and in an object store: kills, full disks and rival runs."""

import errno
import io
import os
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import curate
from curate import CurateError, Map, Pipeline, read
from curate.executors.local import LocalExecutor
from curate.io import lease
from curate.io.destination import Destination

SCRIPT = Path(__file__).with_name("killed_runs.py")
OLD, NEW = (runpy.run_path(str(SCRIPT))[name] for name in ("OLD", "NEW"))
NEW_FILES = [
    "README.md",
    *(f"{x}/part-00000000.parquet" for x in ("data/held", "data/train", "dropped")),
    "manifest.json",
    "report.html",
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def killed_outputs(base, stride=1):
    printed = subprocess.check_output([sys.executable, SCRIPT, base, str(stride)], text=True, timeout=300)
    assert len(printed.splitlines()) > 10 / stride
    return printed.splitlines()


def texts_in(out):
    return sorted(text for path in out.glob("data/*/*") for text in pq.read_table(path)["text"].to_pylist())


def test_a_kill_at_any_step_of_the_swap_leaves_one_whole_output(tmp_path):
    states = []
    for out in map(Path, killed_outputs(tmp_path)):
        texts, finished = texts_in(out), (out / "manifest.json").exists()
        states.append((texts[0] if texts else None, finished))
        assert texts in (["old", "older"], ["new", "newer"], [])
        if finished:
            curate.verify(out)
        else:
            with pytest.raises(CurateError, match="has not finished"):
                curate.verify(out)
            with pytest.raises(CurateError, match="finish"):
                Pipeline(read(out)).collect()
            with Destination(str(out)).claimed():  # So a next run that fails still leaves an output.
                assert curate.verify(out)["counts"]["splits"] == {"train": 1, "held": 1}
        NEW.run(out, workers=1)
        assert texts_in(out) == ["new", "newer"] and curate.verify(out)
        assert {path.name for path in out.iterdir()} == {".work", *(name.partition("/")[0] for name in NEW_FILES)}
    order = [("old", True), ("old", False), (None, False), ("new", False), ("new", True)]
    assert states == sorted(states, key=order.index) and set(states) == set(order)


def test_everything_is_flushed_before_the_old_manifest_goes(tmp_path, monkeypatch):
    OLD.run(tmp_path, workers=1)
    before, flushed, fsync = (tmp_path / "manifest.json").read_bytes(), set(), os.fsync

    def flush(handle):
        with suppress(FileNotFoundError):
            if (tmp_path / "manifest.json").read_bytes() == before:
                flushed.add(os.fstat(handle).st_ino)
        fsync(handle)

    monkeypatch.setattr(os, "fsync", flush)
    NEW.run(tmp_path, workers=1)
    assert flushed >= {(tmp_path / name).stat().st_ino for name in [*NEW_FILES, "data", "data/held", "dropped"]}


def test_a_full_disk_while_publishing_leaves_the_last_output(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    OLD.run(tmp_path, workers=1)
    with monkeypatch.context() as patch, pytest.raises(CurateError, match="No space left"):
        patch.setattr(os, "link", full)
        patch.setattr("shutil.copyfile", full)
        NEW.run(tmp_path, workers=1)
    assert texts_in(tmp_path) == ["old", "older"] and curate.verify(tmp_path)
    assert NEW.run(tmp_path, workers=1).tasks_run == 0


@pytest.fixture
def objects(s3, s3_client):
    """The objects under a URL, by name, without the markers of folders."""

    def fetch(url):
        bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
        listing = s3_client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        keys = [entry["Key"] for entry in listing if not entry["Key"].endswith("/")]
        return {key[len(prefix) :]: s3_client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    return fetch


@pytest.mark.parametrize(("folder", "format"), [("", "jsonl.gz"), ("/a b/[out]", "parquet")])
def test_a_store_gets_the_same_bytes_as_a_disk(s3, objects, tmp_path, folder, format):
    OLD.run(s3 + folder, workers=1)
    NEW.run(f"{s3}{folder}/", format=format, workers=2)
    NEW.run(out := tmp_path / "out", format=format, workers=1)
    found = objects(s3 + folder)
    assert b"Curation report" in found.pop("report.html")
    assert found == {p.relative_to(out).as_posix(): p.read_bytes() for p in out.glob("[!.]*/**/*.*")} | {
        name: (out / name).read_bytes() for name in ("README.md", "manifest.json")
    }
    assert sorted(Pipeline(read(s3 + folder)).collect()["text"].to_pylist()) == ["new", "newer"]
    assert curate.verify(s3 + folder) == curate.verify(out)


def test_only_what_is_missing_is_uploaded_again(s3, s3_client):
    NEW.run(s3, workers=1)
    assert NEW.run(s3, workers=1).tasks_run == 0
    s3_client.delete_object(Bucket=s3[5:], Key=NEW_FILES[1])
    with pytest.raises(CurateError, match=f"{NEW_FILES[1]}: is missing"):
        curate.verify(s3)
    assert NEW.run(s3, workers=1).tasks_run == 1 and curate.verify(s3)


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_upload_is_resumed_at_once(s3, objects, stride):
    for out in killed_outputs(s3, stride):
        found = objects(out)
        parts = [pq.read_table(io.BytesIO(content)) for name, content in found.items() if name.startswith("data/")]
        assert len({part["text"][0].as_py()[:3] for part in parts}) <= 1
        if "manifest.json" in found:
            curate.verify(out)
        NEW.run(out, workers=1)
        assert sorted(objects(out)) == NEW_FILES


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "data/train/part-00000000.parquet"])
def test_objects_of_others_are_never_overwritten(s3, s3_client, objects, name):
    s3_client.put_object(Bucket=s3[5:], Key=name, Body=b"{}")
    with pytest.raises(CurateError, match="was not written by curate"):
        NEW.run(s3, workers=1)
    assert objects(s3) == {name: b"{}"}


def test_a_second_run_is_refused_from_this_machine_and_from_another(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with Destination(s3).claimed():
        for home in ("cache", "another machine"):
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / home))
            with pytest.raises(CurateError, match="Another run is writing"):
                NEW.run(s3, workers=1, work_dir=tmp_path / "work")
    assert NEW.run(s3, workers=1).rows_kept == 2


def test_a_lease_that_is_not_renewed_passes_on_and_its_holder_stops(s3, objects, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 600)
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0)
    taken = []

    def stall(row):
        if objects(s3) and not taken:
            taken.append(True)
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
            NEW.run(s3, workers=1)
        return row

    with pytest.raises(CurateError, match="lost its lease"):
        Pipeline(["late"], [Map(stall)]).run(s3, workers=1)
    assert sorted(objects(s3)) == NEW_FILES


def test_a_worker_with_another_endpoint_uploads_nothing(s3, s3_endpoint, objects, monkeypatch):
    class Elsewhere(LocalExecutor):
        def map(self, *arguments, **options):
            with monkeypatch.context() as patch:
                patch.setenv("AWS_ENDPOINT_URL", f"{s3_endpoint}/other")
                return iter(list(super().map(*arguments, **options)))

    with pytest.raises(CurateError, match="another AWS_ENDPOINT_URL"):
        NEW.run(s3, executor=Elsewhere(1))
    assert list(objects(s3)) == [".curate-unfinished"]


def test_a_missing_bucket_is_said_plainly(s3):
    with pytest.raises(CurateError, match=f"Cannot .* {s3}-typo/out"):
        NEW.run(f"{s3}-typo/out", workers=1)


@pytest.mark.parametrize("url", ["s3://", "s3://bucket//out", "s3://key:se/cret@bucket/out"])
def test_a_bad_url_is_refused_without_showing_a_secret(url):
    with pytest.raises(CurateError, match="URL") as caught:
        Destination(url)
    assert "cret" not in str(caught.value)
