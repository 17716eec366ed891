"""One request to a server, with its time-out and retries. Whatever leaves here has had the key taken out."""

import json
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import httpx2

from curate.errors import CurateError
from curate.generation.endpoint import SHORTEST_SECRET, Endpoint, without_key
from curate.generation.requests import Answer
from curate.generation.wire import Malformed, error_text, read_answer, retry_after
from curate.redaction import shortened
from curate.values import dump_json

# In seconds. A server that asks for more than the longest wait has run out of quota for the day.
FIRST_BACKOFF, LONGEST_BACKOFF, LONGEST_WAIT = 1.0, 60.0, 900.0
_GLANCE, _WORTH_TELLING = 0.1, 10
_ADVICE = {
    401: "Check the key, and that key_env names its variable.",
    402: "Check the account's credit.",
    404: "Check the model's name, and the url, which usually ends in /v1.",
    405: "Check the url, which usually ends in /v1.",
    407: "Check the proxy's credentials.",
}
_LIBRARY_LOGS = [logging.getLogger(name) for name in ("httpx2", "httpcore2.http11")]
KEPT = "The replies so far are kept, and the same command (without fresh) continues from here."


class Refused(Exception):
    """The server will not take this request. The fault may be the row's or the settings'."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class Failed(Exception):
    """A try that is worth repeating. `is_outage` if no other row would have fared better."""

    def __init__(self, problem: str, is_outage: bool = False, wait: float | None = None) -> None:
        super().__init__(problem)
        self.is_outage, self.wait = is_outage, wait


class Connection:
    """Safe on several threads."""

    def __init__(self, endpoint: Endpoint, max_new_tokens: int) -> None:
        self._endpoint, self._max_new_tokens = endpoint, max_new_tokens
        url = urlsplit(endpoint.url)
        self._http = httpx2.Client(
            timeout=endpoint.timeout,
            follow_redirects=False,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=endpoint.concurrency),
            # A proxy would look for these on its own machine. For https, the environment also names certificates.
            trust_env=url.scheme == "https" or url.hostname not in ("localhost", "127.0.0.1", "::1"),
        )
        self._paused_until, self._pausing = 0.0, threading.Lock()
        for log in _LIBRARY_LOGS:
            log.addFilter(self._masked)

    def close(self) -> None:
        self._http.close()
        for log in _LIBRARY_LOGS:
            log.removeFilter(self._masked)

    def _masked(self, record: logging.LogRecord) -> bool:
        """The library logs the status line and headers of answers, which may echo the key."""
        if key := os.environ.get(self._endpoint.key_env or "", "").strip():
            record.msg, record.args = without_key(record.getMessage(), key), ()
        return True

    def ask(self, body: dict[str, Any], check_wanted: Callable[[], None]) -> Answer:
        """`check_wanted` is called before each try and during waits, and raises to give up."""
        due, tries = 0.0, 0
        while True:
            check_wanted()
            if (left := max(due, self._paused_until) - time.monotonic()) > 0:
                time.sleep(min(left, _GLANCE))
                continue
            try:
                return self._try(body)
            except Failed as failure:
                tries += 1
                if failure.wait is not None:
                    self._pause(failure.wait, str(failure))
                if tries > self._endpoint.retries:
                    raise
                if not failure.wait:
                    backoff = min(LONGEST_BACKOFF, FIRST_BACKOFF * 2 ** min(tries - 1, 30))
                    due = time.monotonic() + backoff * random.SystemRandom().uniform(0.5, 1)

    def _pause(self, seconds: float, problem: str) -> None:
        """For all threads: a rate limit is the account's, not the request's."""
        if seconds > LONGEST_WAIT:
            raise CurateError(f"{self._endpoint.url} asks for a wait of {seconds:,.0f} s ({problem}). {KEPT}")
        with self._pausing:
            now = time.monotonic()
            if seconds >= _WORTH_TELLING and self._paused_until < now:
                logging.getLogger("curate").warning("Waiting %.0f s, as %s asks.", seconds, self._endpoint.url)
            self._paused_until = max(self._paused_until, now + seconds)

    def _try(self, body: dict[str, Any]) -> Answer:
        url, key = self._endpoint.url, self._endpoint._key()
        response, data = self._exchange(body, key)
        status, lack = response.status_code, ""
        if status == 200:
            try:
                return _withheld(read_answer(data, self._max_new_tokens), key)
            except Malformed as error:
                lack = f"the answer is no chat completion, as {error}: "
        whole = without_key(error_text(data)[:10_000], key)
        text = shortened(whole, 400)
        if 300 <= status < 400:
            target = without_key(response.headers.get("location", "").partition("?")[0], key)
            raise CurateError(f"{url} redirects to {target!r}. The key and the rows go only to the url that you give.")
        if advice := _ADVICE.get(402 if status == 429 and "insufficient_quota" in whole else status):
            raise CurateError(f"{url}, asked for {self._endpoint.model!r}, answers HTTP {status}: {text} {advice}")
        if 400 <= status < 500 and status not in (408, 409, 425, 429):
            raise Refused(status, text)
        raise Failed(f"HTTP {status}: {lack}{text}", status in (429, 502, 503), retry_after(response.headers))

    def _exchange(self, body: dict[str, Any], key: str | None) -> tuple[httpx2.Response, bytes]:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        url, timeout = f"{self._endpoint.url}/chat/completions", self._endpoint.timeout
        deadline, chunks = time.monotonic() + timeout, []
        failure = Failed(f"no answer within {timeout:g} s")
        try:
            with self._http.stream("POST", url, content=dump_json(body).encode(), headers=headers) as response:
                for chunk in response.iter_bytes():
                    chunks.append(chunk)
                    # The library's time-out is for each read, and gateways send blanks to keep a line open.
                    if time.monotonic() > deadline:
                        break
                else:
                    return response, b"".join(chunks)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            failure = Failed(without_key(f"cannot connect: {error}", key), is_outage=True)
        except httpx2.TimeoutException:
            pass
        except httpx2.HTTPError as error:
            failure = Failed(without_key(f"{type(error).__name__}: {error}", key))
        raise failure  # Outside the handlers, since the library's errors hold the request and its headers.


def _withheld(answer: Answer, key: str | None) -> Answer:
    for place, reply in enumerate(answer["replies"]):
        if key and len(key) >= SHORTEST_SECRET and json.dumps(key)[1:-1] in json.dumps(reply):
            answer["replies"][place] = {"reason": "key_in_reply", "problem": "the reply quotes the key"}
        elif "problem" in reply:
            reply["problem"] = without_key(reply["problem"], key)
    return answer
