import pytest

from chat_server import ChatServer
from curate.generation import connection


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(connection, "FIRST_BACKOFF", 0.001)
    return tmp_path / "cache"


@pytest.fixture
def server():
    with ChatServer() as started:
        yield started
