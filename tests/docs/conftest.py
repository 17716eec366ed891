import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from chat_server import ChatServer, completion


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    from docs import hub

    return hub.fill(tmp_path_factory.mktemp("hub"))


def _stand_in_for_data_sets(monkeypatch, folder):
    import datasets

    from docs import stand_ins

    stand_ins.write(folder / "set" / "train.jsonl", stand_ins.SUMS)
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: load(str(folder / "set"), streaming=True))
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, **__: SimpleNamespace(sha=folder.name))


def _guesses(ask):
    """One of four is right, for the sums that stand in for a reader's prompts."""
    first = int(ask.text.split()[2])
    return completion(*(f"The answer is {first + number}." for number in range(ask.body.get("n", 1))))


@pytest.fixture
def follow(hub_cache, tmp_path, tmp_path_factory, monkeypatch, request):
    """Runs a page's examples in an empty folder, offline, and gives their `Reader`."""
    from curate_train.graph import compiling
    from docs.reader import SERVER, Reader

    # Graphs are traced both ways, but not built as C++, which takes minutes. tests/train/graph does that.
    compiler = compiling._Compiler
    monkeypatch.setattr(compiling, "_Compiler", lambda _, *others: compiler("aot_eager", *others))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # `curate run` adds its file's folder.
    # The variables are for worker processes. This one has read them already.
    settings = {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    for name, value in (settings | {"XDG_CACHE_HOME": str(tmp_path / ".cache"), "MY_API_KEY": "made-up-key"}).items():
        monkeypatch.setenv(name, value)

    def run(page):
        text, server, s3_client = page.read_text(encoding="utf-8"), None, None
        if "hf://" in text:
            _stand_in_for_data_sets(monkeypatch, tmp_path_factory.mktemp("data_sets"))
        if "s3://bucket" in text:
            (s3_client := request.getfixturevalue("s3_client")).create_bucket(Bucket="bucket")
        if SERVER in text:
            server = stack.enter_context(ChatServer(_guesses)).url
        return Reader(page, server, s3_client).follow()

    with ExitStack() as stack:
        yield run
