"""A real cluster of two nodes, on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time

import psutil
import pyarrow as pa
import pytest

import curate
import curate_train
import planted
import tiny_models
from chat_server import ChatServer, echo
from curate import CurateError, Endpoint, Filter, Generate, Map, Pipeline, RayExecutor, TextDeduplicator, read
from curate.engine import memory
from curate.engine.plan import phases_of, steps_of
from curate.io import shards
from jobs import all_corpus_stages, contents, pages, wait_for, write_jsonl

# Ray reads these when it is imported. The first keeps it on loopback, and from looking for a route to the internet.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=os.urandom(16).hex()
)


def add_node(cluster, name, **resources):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE", name)
        return cluster.add_node(
            node_ip_address="127.0.0.1", include_dashboard=False, dashboard_agent_listen_port=0, **resources
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from ray.cluster_utils import Cluster

    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it runs, even with usage reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        cluster = Cluster()
        try:
            add_node(cluster, "head")
            add_node(cluster, "second")
            yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 16 << 10)
    monkeypatch.setattr(memory, "DEFAULT_TASK_BYTES", 200_000)
    return read(write_jsonl(tmp_path / "in.jsonl", pages(600)))


@pytest.mark.slow
def test_the_cluster_listens_on_loopback_alone(cluster):
    sockets = [each for child in psutil.Process().children(recursive=True) for each in child.net_connections()]
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


@pytest.mark.slow
def test_a_node_is_lost_mid_run_and_the_rows_are_the_local_ones(cluster, source, tmp_path):
    def hang_on_second_node(row):
        if node := os.environ.get("NODE"):
            (tmp_path / node).touch()
            time.sleep(300 if node == "second" else 0.02 * (not (tmp_path / "second").exists()))
        return {}

    def lose_node():
        wait_for((tmp_path / "second").exists)
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)

    stages = all_corpus_stages()
    pipeline = Pipeline(source, [*stages[:2], Map(hang_on_second_node), *stages[2:]])
    pipeline.run(tmp_path / "local", workers=1)
    (killer := threading.Thread(target=lose_node)).start()
    pipeline.run(tmp_path / "ray", executor=RayExecutor(cluster.address))
    killer.join()
    assert not cluster.worker_nodes and (tmp_path / "head").exists()
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")
    assert (tmp_path / "ray/manifest.json").read_text() == (tmp_path / "local/manifest.json").read_text()
    add_node(cluster, "second")


@pytest.mark.slow
def test_generation_resumes_row_by_row_within_one_bound_for_all_nodes(cluster, source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ChatServer(lambda ask: (402, "No credit") if ask.number >= 100 else echo(ask), delay=0.005) as server:
        pipeline = Pipeline(source, [Generate(Endpoint(server.url, "teacher", concurrency=2))])
        with pytest.raises(CurateError, match="No credit"):
            pipeline.run(tmp_path / "ray", executor=RayExecutor(cluster.address))
        server.respond = echo
        summary = pipeline.run(tmp_path / "ray", executor=RayExecutor(cluster.address))
    assert summary.rows_kept == 600 and set(server.answered.values()) == {1} and server.peak <= 2


@pytest.mark.slow
def test_the_driver_opens_no_file_of_rows_or_keys(cluster, source, tmp_path, monkeypatch):
    def watched(path, *rest, mapped=pa.memory_map):
        assert ".work" not in str(path)
        return mapped(path, *rest)

    pipeline = Pipeline(source, all_corpus_stages(save_index=tmp_path / "index"))
    with monkeypatch.context() as patch:
        patch.setattr(pa, "memory_map", watched)
        with pytest.raises(AssertionError):
            pipeline.run(tmp_path / "local", workers=1)
        summary = pipeline.run(tmp_path / "out", executor=RayExecutor(cluster.address))
    assert json.loads((tmp_path / "index/index.json").read_text())["rows"] == summary.stages[1].rows_out
    again = Pipeline(source, [TextDeduplicator(0.7, against=tmp_path / "index")])
    assert not list(again.stream(executor=RayExecutor(cluster.address)))


@pytest.mark.slow
def test_errors_come_back_as_they_do_locally(cluster, source, tmp_path):
    with (tmp_path / "in.jsonl").open("a") as file:
        file.write("{oops\n")
    with pytest.raises(CurateError, match=r"in\.jsonl, line 601"):
        Pipeline(source).run(tmp_path / "out", executor=RayExecutor(cluster.address))
    dies = Map(lambda row: os._exit(1) if "NODE" in os.environ else {})
    with pytest.raises(CurateError, match="Ray could not finish a task"):
        Pipeline(["a"], [dies]).run(tmp_path / "out", executor=RayExecutor(cluster.address))


@pytest.mark.slow
def test_from_the_command_line_with_relative_paths(cluster, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", pages(100))
    (tmp_path / "mine.py").write_text("def even(row):\n    return row['n'] % 2 == 0\n")
    (tmp_path / "job.py").write_text(
        "from curate import *\nfrom mine import even\npipeline = Pipeline(read('in.jsonl'), [Filter(even)])\n"
    )
    command = [sys.executable, "-m", "curate", "run", "job.py", "--out", "out", "--ray", cluster.address]
    assert "100 rows in, 50 kept" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_an_address_where_nothing_answers(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        executor = RayExecutor(f"127.0.0.1:{unanswered.getsockname()[1]}")
        with pytest.raises(CurateError, match="No Ray cluster answers"):
            Pipeline(["a"]).run(tmp_path, executor=executor)


@pytest.mark.slow
def test_workers_that_outlive_a_run_see_an_edited_module(cluster, source, tmp_path, monkeypatch):
    import ray

    def keep(row):
        from edited_rules import LEAST

        return row["n"] >= LEAST

    monkeypatch.syspath_prepend(tmp_path)
    ray.init(cluster.address)
    try:
        for least in (5, 100):
            (tmp_path / "edited_rules.py").write_text(f"LEAST = {least}\n")
            sys.modules.pop("edited_rules", None)
            assert (
                Pipeline(source, [Filter(keep)]).run(tmp_path / "out", executor=RayExecutor()).rows_kept == 600 - least
            )
    finally:
        ray.shutdown()


def on_both(cluster, pipeline, tmp_path):
    """Requires the same rows, drops and counts from both executors, and gives the stages' counts by name."""
    pipeline.run(tmp_path / "local", workers=1)
    summary = pipeline.run(tmp_path / "ray", executor=RayExecutor(cluster.address))
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")
    assert (tmp_path / "ray/manifest.json").read_text() == (tmp_path / "local/manifest.json").read_text()
    return {stage.name: stage for stage in summary.stages}


@pytest.mark.slow
@pytest.mark.usefixtures("source")
def test_cleaning_scoring_and_sampling_give_the_local_rows(cluster, tmp_path):
    stages = [
        curate.DomainBlocklistFilter(["casino.example"]),
        curate.MainContentExtractor(),
        curate.TextRepairer(),
        curate.LanguageFilter("en"),
        curate.WordBlocklistFilter(["free spins"]),
        curate.BoilerplateRemover(min_rows=20),
        curate.LengthDifficultyScorer(column="words"),
        curate.ColumnDifficultyScorer("label", levels=["a", "b"]),
        curate.ClassBalancer("label"),
        curate.Sampler(rows=40, keep_highest="words"),
        curate.Shuffler(),
    ]
    counts = on_both(cluster, Pipeline(read(write_jsonl(tmp_path / "web.jsonl", planted.pages(240))), stages), tmp_path)
    dropping = {"DomainBlocklistFilter", "LanguageFilter", "WordBlocklistFilter", "ClassBalancer", "Sampler"}
    assert {name for name, stage in counts.items() if stage.dropped} >= dropping
    rows = Pipeline(read(tmp_path / "ray")).collect().to_pylist()
    assert len(rows) == 40 and [row["n"] for row in rows] != sorted(row["n"] for row in rows)
    assert all("café" in row["text"] and "<" not in row["text"] and planted.FOOTER not in row["text"] for row in rows)


@pytest.mark.slow
@pytest.mark.usefixtures("source")
@pytest.mark.parametrize("settings", [{}, {"action": "replace", "key": "k"}, {"action": "drop"}], ids=str)
def test_a_redacting_run_leaves_no_value_behind(cluster, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = write_jsonl(tmp_path / "people.jsonl", planted.people(300))
    with file.open("a") as lines:
        lines.write(f'{{"text": "Cut short, from {planted.PERSONAL[0]}\n')
    # The first two stages spill and drop rows that are not yet redacted.
    stages = [curate.ExactDeduplicator(), curate.WordBlocklistFilter(["spam"]), curate.PiiRedactor(**settings)]
    counts = on_both(cluster, Pipeline(read(file, on_error="skip"), [*stages, curate.Shuffler()]), tmp_path)
    assert counts["ExactDeduplicator"].dropped and counts["WordBlocklistFilter"].dropped
    assert counts["PiiRedactor"].counts["email"] and counts["Shuffler"].rows_out
    assert planted.found_in(tmp_path) == {file: set(planted.PERSONAL)}
    assert (tmp_path / "cache").is_dir() and not list(tmp_path.rglob("*.rows"))


@pytest.mark.slow
@pytest.mark.usefixtures("source")
def test_model_stages_give_the_local_rows(cluster, tmp_path):
    texts = tiny_models.sentences(400, 10, 60)
    file = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts + texts[::5]])
    classifier, encoder = tiny_models.classifier(tmp_path / "classifier"), tiny_models.encoder(tmp_path / "encoder")
    tagger = tiny_models.tagger(tmp_path / "tagger")
    stages = [
        curate.ToxicityFilter(classifier),
        curate.ClassifierFilter(classifier, labels="fine", top_share=0.8),
        curate.SemanticDeduplicator(0.999, model=encoder),
        curate.SemanticDecontaminator([{"question": text} for text in texts[:40]], threshold=0.999, model=encoder),
        curate.PerplexityDifficultyScorer(tiny_models.language_model(tmp_path / "language")),
        curate.PiiRedactor(model=tagger, annotate=True),
    ]
    counts = on_both(cluster, Pipeline(read(file), stages), tmp_path)
    assert all(stage.dropped for stage in list(counts.values())[:4])
    assert counts["PiiRedactor"].counts["person"] and counts["PiiRedactor"].rows_out > 50


@pytest.mark.slow
def test_a_teachers_targets_are_the_local_ones(cluster, tmp_path):
    from tiny_llms import counting, llm

    llm().save_pretrained(tmp_path / "teacher")
    stage = curate_train.TeacherTargets(tmp_path / "teacher", top_k=4, task_tokens=300, precision="fp32")
    counts = on_both(cluster, Pipeline(counting(40), [stage, curate.SequencePacker(64)]), tmp_path)
    assert counts["TeacherTargets"].counts["targets"] == sum(sum(row["loss_mask"]) for row in counting(40))


def where(name):
    def note(row):
        import ray

        gpus = ray.get_runtime_context().get_assigned_resources().get("GPU", 0) if "NODE" in os.environ else 0
        return {name: f"{gpus:g}", f"{name}_worker": os.getpid(), f"{name}_node": os.environ.get("NODE", "")}

    return Map(note)


@pytest.mark.slow
def test_only_tasks_that_run_a_model_take_a_share_of_a_gpu(cluster, source, tmp_path, monkeypatch):
    def run(stage, **settings):
        stages = [stage, where("first"), curate.Shuffler(), where("second")]
        rows = pa.Table.from_batches(Pipeline(source, stages).stream(executor=RayExecutor(cluster.address, **settings)))
        return {name: set(rows[name].to_pylist()) for name in rows.column_names}

    model = tiny_models.classifier(tmp_path / "classifier")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray refuses a GPU that this hides.
    node = add_node(cluster, "gpu", num_gpus=1)  # Only declared: Ray schedules by the number.
    try:
        seen = run(curate.ToxicityFilter(model, annotate=True), tasks_per_gpu=4)
        assert (seen["first"], seen["second"]) == ({"0.25"}, {"0"})
        assert seen["first_node"] == {"gpu"} and len(seen["first_worker"]) == 1 < len(source.shards())
        assert run(curate.ToxicityFilter(model, annotate=True, device="cpu"))["first"] == {"0"}
    finally:
        cluster.remove_node(node)


def test_which_phases_want_a_gpu():
    def wanted(*stages):
        redactors = tuple(stage for stage in stages if stage.scrubber())
        return [phase.wants_gpu for phase in phases_of(steps_of(stages), None, redactors, reported=False)]

    assert wanted(curate.Shuffler(), curate.SemanticDeduplicator(), curate.PiiRedactor()) == [False, True, False]
    assert wanted(curate.Shuffler(), curate.PiiRedactor(model="names", annotate=True)) == [False, True]
    assert wanted(curate.Shuffler(), curate.PiiRedactor(model="names")) == [True, True]
    assert wanted(curate.PiiRedactor(model="names", device="cpu")) == [False]
    assert wanted(curate_train.TeacherTargets("teacher"), curate.SequencePacker()) == [False, True, False]
    with pytest.raises(CurateError, match="tasks_per_gpu"):
        RayExecutor("127.0.0.1:1", tasks_per_gpu=0)
