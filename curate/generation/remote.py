"""A teacher behind a server: bounds the requests in flight, and tells a bad row from a bad setting."""

import hashlib
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, cast

from curate.errors import CurateError
from curate.generation.connection import KEPT, Connection, Failed, Refused
from curate.generation.endpoint import Endpoint
from curate.generation.requests import Answer, Prompt, Request, Sampling, missing, refusal
from curate.generation.wire import body_of, reason_of
from curate.memo import Memo

# If the server refuses even this, no row is to blame.
HARMLESS = Prompt([{"role": "user", "content": "Reply with one word: hello."}])


class RemoteTeacher:
    def __init__(self, endpoint: Endpoint, sampling: Sampling) -> None:
        self._endpoint, self._sampling = endpoint, sampling
        self.identity = {"url": endpoint.url, "model": endpoint.model, "extra": endpoint.extra or {}}
        self._connection = Connection(endpoint, sampling.max_new_tokens)
        weakref.finalize(self, self._connection.close)
        # Runs with no output folder share one memo, and must not wait for each other's servers.
        self._server = hashlib.sha256(endpoint.url.encode()).hexdigest()[:16]
        # Threads queue on these first, since each that waits for a file's lock holds two files open.
        self._turns = [threading.Lock() for _ in range(endpoint.concurrency)]
        # What has been learnt of the server.
        self._limit_name, self._takes_n, self._has_answered = "max_tokens", True, False

    def answer(self, requests: Sequence[Request], count: int, memo: Memo) -> list[list[Answer]]:
        waiting, stop = deque(enumerate(requests)), threading.Event()
        results: list[list[Answer]] = [[] for _ in requests]
        errors: list[Exception] = []

        def check_wanted() -> None:
            memo.check_running()
            if stop.is_set():
                raise CancelledError

        def work(slot: int) -> None:
            while not stop.is_set():
                try:
                    place, request = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[place] = self._complete(request, count, memo, slot, check_wanted)
                except Exception as error:
                    errors.append(error)
                    stop.set()

        # Leaving the block waits for the requests in flight, which are paid for, and so stores their replies.
        with ThreadPoolExecutor(self._endpoint.concurrency, "curate-request") as threads:
            try:
                list(threads.map(work, range(min(self._endpoint.concurrency, len(requests)))))
            finally:
                stop.set()
        if errors:
            raise errors[0]
        return results

    def _complete(
        self, request: Request, count: int, memo: Memo, slot: int, check_wanted: Callable[[], None]
    ) -> list[Answer]:
        with self._turns[slot], memo.entry(request.key) as entry:
            answers = cast(list[Answer], entry.records)
            while numbers := missing(answers, count):  # Many servers give one choice, whatever `n` is.
                try:
                    # Every worker has a thread for each slot, and they take turns.
                    with memo.slot(f"{self._server}-{slot}"):
                        entry.add({**self._judged(request, numbers, check_wanted)})
                except Failed as failure:
                    problem = f"{self._endpoint.retries + 1} tries failed, the last with: {failure}"
                    if self._endpoint.on_failure == "drop" and not failure.is_outage:
                        return [*answers, refusal("no_answer", problem)]
                    advice = "" if failure.is_outage else ' Raise timeout or retries, or pass on_failure="drop".'
                    raise CurateError(f"{request.origin}: at {self._endpoint.url}, {problem}. {KEPT}{advice}") from None
            return answers

    def _judged(self, request: Request, numbers: range, check_wanted: Callable[[], None]) -> Answer:
        try:
            return self._ask(request.prompt, request.seed(numbers[0]), len(numbers), check_wanted)
        except Refused as refused:
            reason, problem = reason_of(refused.status, str(refused)), str(refused)
        if reason != "too_long" or not self._has_answered:
            try:
                self._ask(HARMLESS, 0, 1, check_wanted)
            except Refused as refused:
                raise CurateError(
                    f"{self._endpoint.url} refuses even a one-line prompt for {self._endpoint.model!r}, with {refused} "
                    "Check the model's name, the key and the settings."
                ) from None
        return refusal(reason, problem)

    def _ask(self, prompt: Prompt, seed: int, count: int, check_wanted: Callable[[], None]) -> Answer:
        count, limit_name = count if self._takes_n else 1, self._limit_name
        body: dict[str, Any] = body_of(self._endpoint.model, prompt, self._sampling, seed)
        body |= {limit_name: self._sampling.max_new_tokens, "n": count if count > 1 else None}
        body |= self._endpoint.extra or {}
        try:
            answer = self._connection.ask({k: v for k, v in body.items() if v is not None}, check_wanted)
        except Refused as refused:
            # OpenAI's newer models insist on the newer name, which older servers would silently ignore.
            if limit_name == "max_tokens" and re.search(r"(?i)\buse\W+max_completion_tokens", str(refused)):
                self._limit_name = "max_completion_tokens"
                return self._ask(prompt, seed, count, check_wanted)
            if count == 1 or reason_of(refused.status, str(refused)) == "content_filter":
                raise
            answer = self._ask(prompt, seed, 1, check_wanted)
            self._takes_n = False
        self._has_answered = True
        return answer
