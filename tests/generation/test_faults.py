"""A server that misbehaves, and a key that must stay secret."""

import json
import logging
import pickle
import socket
import threading
import traceback
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from chat_server import ChatServer, completion, echo
from curate import CurateError, Endpoint, Generate, Pipeline
from curate.generation import connection
from curate.generation.wire import retry_after

KEY = "sk-made/up+Key0123456789abcdefXYZ"


def error(status, message, code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


def collected(server, prompts, n=1, **settings):
    stage = Generate(Endpoint(server.url, "teacher", **{"concurrency": 1} | settings), n=n)
    rows, dropped = Pipeline(prompts, [stage]).collect(with_dropped=True)
    return rows, [row["reason"] for row in dropped.to_pylist()]


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when the client sleeps."""
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + max(seconds, 1e-6))
    monkeypatch.setattr(connection, "time", clock)
    return clock


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "30"},
        {"Retry-After": "1", "retry-after-ms": "30000"},
        {"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"},
        {"Retry-After": "Sunday, 06-Nov-94 08:50:07 GMT", "Date": "Sun Nov  6 08:49:37 1994"},
    ],
)
def test_retry_after_is_honoured(server, clock, headers):
    times = []
    server.respond = lambda ask: times.append(clock.now) or (echo(ask) if ask.number else (429, "Slow", headers))
    assert len(collected(server, ["a"])[0]) == 1
    assert times[1] - times[0] == pytest.approx(30, abs=0.01)


@pytest.mark.parametrize("value", ["soon", "", "-1", "nan", "inf"])
def test_a_retry_after_that_means_nothing_is_passed_over(value):
    assert retry_after({"retry-after": value}) is None


def test_waits_double_and_an_outage_drops_no_row(server, clock, monkeypatch):
    monkeypatch.setattr(connection, "FIRST_BACKOFF", 1)
    times = []
    server.respond = lambda ask: times.append(clock.now) or (503, "Down")
    with pytest.raises(CurateError, match=r"<memory>, line 1: .* 5 tries failed.*HTTP 503: Down"):
        collected(server, ["a", "b"], retries=4, on_failure="drop")
    assert len(times) == 5 and all(2**n / 2 <= times[n + 1] - times[n] <= 2**n + 0.01 for n in range(4))


@pytest.mark.parametrize(
    "fault",
    [
        None,
        (500, "Oops"),
        (408, ""),
        (200, "<html>"),
        (200, "[]"),
        (200, {"choices": []}),
        (200, {"choices": [{"text": "a"}]}),
        (200, '{"choices": [', {"Content-Length": "99"}),
        (200, "not gzip", {"Content-Encoding": "gzip"}),
        error(200, "Upstream failed"),
        completion("Half a", finish="error"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_stops_or_drops(server, fault):
    server.respond = lambda ask: fault if ask.number == 0 or ask.text == "b" else echo(ask)
    with pytest.raises(CurateError, match=r"line 2: .* 2 tries failed"):
        collected(server, ["a", "b"], retries=1)
    rows, dropped = collected(server, ["a", "b"], retries=0, on_failure="drop")
    assert len(rows) == 1 and dropped == ["no_answer"] and [ask.text for ask in server.asks] == [*"aabbb"]
    server.respond = echo
    assert len(collected(server, ["a", "b"])[0]) == 2


@pytest.mark.parametrize("trickles", [False, True])
def test_a_request_that_never_ends_times_out(server, trickles):
    over = threading.Event()
    blanks = (" " for _ in iter(lambda: over.wait(0.01), True))
    server.respond = lambda ask: (200, blanks) if trickles else over.wait(60) and None
    with pytest.raises(CurateError, match=r"no answer within 0\.2 s"):
        collected(server, ["a"], timeout=0.2, retries=0)
    over.set()


def test_a_server_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(CurateError, match="cannot connect"):
            collected(SimpleNamespace(url=f"http://127.0.0.1:{unused.getsockname()[1]}"), ["a"], on_failure="drop")


@pytest.mark.parametrize(
    ("fault", "message", "asks"),
    [
        (error(401, "Bad key"), "HTTP 401: Bad key Check the key", 1),
        (error(404, "No such model"), "'teacher'.*No such model", 1),
        (error(429, "Quota", "insufficient_quota"), "credit", 1),
        ((429, "Tomorrow", {"Retry-After": "86400"}), "a wait of 86,400 s", 1),
        (error(403, "Forbidden"), "refuses even", 2),
        (error(400, "Invalid model"), "refuses even.*Invalid model", 2),
        (error(400, "max_tokens is too large"), "refuses even", 2),
    ],
)
def test_a_wrong_setting_stops_the_run_at_once(server, fault, message, asks):
    server.respond = lambda ask: fault
    with pytest.raises(CurateError, match=message):
        collected(server, [*"abcdef"], on_failure="drop")
    assert len(server.asks) == asks


def test_a_refused_row_is_dropped_and_not_asked_again(server):
    faults = {
        "a": error(400, "This model's maximum context length is 8 tokens", "context_length_exceeded"),
        "b": error(400, "The response was filtered", "content_filter"),
        "c": (413, "<html>"),
        "d": (422, {"detail": "Roles must alternate"}),
    }
    server.respond = lambda ask: faults.get(ask.text) or echo(ask)
    for _ in range(2):
        rows, dropped = collected(server, [*"abcde"])
        assert len(rows) == 1 and sorted(dropped) == ["content_filter", "refused", "too_long", "too_long"]
    assert [ask.text for ask in server.asks if len(ask.text) == 1] == [*"abcde"]


@pytest.mark.parametrize("manner", ["honours", "ignores", "refuses"])
def test_n_replies_whatever_the_server_does_with_n(server, manner):
    def respond(ask):
        if manner == "refuses" and "n" in ask.body:
            return error(400, "Only one completion choice is allowed")
        return completion(f"#{ask.body['seed']}") if manner == "ignores" else echo(ask)

    server.respond = respond
    rows, _ = collected(server, ["a", "b"], n=3)
    assert len({row["messages"][1]["content"] for row in rows}) == len(rows) == 6
    assert len(server.asks) == {"honours": 2, "ignores": 6, "refuses": 7}[manner]


def test_fields_are_renamed_added_and_left_out(server):
    newer = error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    server.respond = lambda ask: newer if "max_tokens" in ask.body else echo(ask)
    collected(server, ["a", "b"], extra={"seed": None, "top_k": 5})
    last = server.asks[-1].body
    assert len(server.asks) == 3 and (last["max_completion_tokens"], last["top_k"]) == (512, 5) and "seed" not in last


def test_a_redirect_is_not_followed(server, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    with ChatServer() as other, pytest.raises(CurateError, match="redirects to"):
        server.respond = lambda ask: (307, "", {"Location": f"{other.url}/chat/completions"})
        collected(server, ["a"], key_env="TEST_KEY")
    assert not other.asks


def test_the_key_is_written_nowhere(server, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("TEST_KEY", KEY + "\n")
    caplog.set_level(logging.DEBUG)
    echoed = f"Bad: {KEY}, {quote(KEY, safe='')}, {KEY[:9]}***{KEY[-4:]}, " + json.dumps(KEY).replace("/", "\\/")
    faults = {"a": error(400, echoed), "b": (500, echoed), "c": completion(f"You sent {KEY}"), "d": (200, echoed)}
    server.respond = lambda ask: faults.get(ask.text) or echo(ask)
    stage = Generate(Endpoint(server.url, "teacher", key_env="TEST_KEY", retries=0, on_failure="drop"))
    assert Pipeline([*"abcde"], [stage]).run(tmp_path / "out", workers=1).rows_kept == 1
    assert {ask.headers["Authorization"] for ask in server.asks} == {f"Bearer {KEY}"}
    texts = [repr(stage), str(pickle.dumps(stage)), str(Pipeline([*"abcd"], [stage]).preview())]
    for fault in (error(401, echoed), error(403, echoed), (302, "", {"Location": f"/{KEY}"})):
        server.respond = lambda ask, fault=fault: fault
        with pytest.raises(CurateError) as caught:
            stage(["f"])
        texts += traceback.format_exception(caught.value)
    texts += [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    whole = "".join([*texts, caplog.text, *capsys.readouterr()])
    assert "Bad: [key] [key] [key] [key]" in whole and "sk-made" not in whole and "Key0123" not in whole


@pytest.mark.parametrize(
    "settings",
    [
        {"url": f"http://me:{quote(KEY, safe='')}@127.0.0.1/v1"},
        {"url": f"http://me:{KEY}@127.0.0.1/v1"},
        {"url": f"http://127.0.0.1/v1?key={KEY}"},
        {"url": f"http://127.0.0.1/{KEY}/v1", "key_env": "TEST_KEY"},
        {"url": KEY},
        {"key_env": KEY},
        {"extra": {"api_key": KEY}, "key_env": "TEST_KEY"},
    ],
)
def test_a_key_in_the_settings_is_refused_without_being_quoted(monkeypatch, settings):
    monkeypatch.setenv("TEST_KEY", KEY)
    with pytest.raises(CurateError) as caught:
        Endpoint(**{"url": "http://127.0.0.1/v1", "model": "teacher"} | settings)
    assert "Key0123" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_key_is_named(server, monkeypatch):
    monkeypatch.delenv("TEST_KEY", raising=False)
    with pytest.raises(CurateError, match="TEST_KEY is not set"):
        collected(server, ["a"], key_env="TEST_KEY")
    assert not server.asks


def test_a_blocked_account_is_not_blamed_on_the_rows(server):
    server.respond = lambda ask: error(403, "Your account has been flagged") if ask.number else echo(ask)
    with pytest.raises(CurateError, match="refuses even"):
        collected(server, [*"abc"])
    server.respond = echo
    assert len(collected(server, [*"abc"])[0]) == 3


def test_an_n_that_is_too_large_is_not_blamed_on_the_rows(server):
    server.respond = lambda ask: error(400, "n is too large") if "n" in ask.body else echo(ask)
    assert len(collected(server, ["a", "b"], n=2)[0]) == 4
