"""A chat completions server on loopback, which answers as a test tells it to, and keeps what it was asked."""

import json
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Ask(NamedTuple):
    number: int
    body: dict
    headers: dict

    @property
    def text(self):
        return self.body["messages"][-1]["content"]


def completion(*replies, finish="stop"):
    """Each reply is a text or a message. A prompt costs 10 tokens, and a reply 3."""
    messages = [{"role": "assistant", **({"content": each} if isinstance(each, str) else each)} for each in replies]
    choices = [{"index": index, "message": each, "finish_reason": finish} for index, each in enumerate(messages)]
    return 200, {"choices": choices, "usage": {"prompt_tokens": 10, "completion_tokens": 3 * len(replies)}}


def echo(ask):
    return completion(*(f"Re {ask.text} #{ask.body.get('seed', 0) + number}" for number in range(ask.body.get("n", 1))))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.asks.append(ask := Ask(len(server.asks), body, dict(self.headers)))
            server.in_flight += 1
            server.peak = max(server.peak, server.in_flight)
        time.sleep(server.delay)
        result = server.respond(ask) if self.path == "/v1/chat/completions" else (404, {"detail": "Not Found"})
        with server.lock:
            server.in_flight -= 1
            if result is not None and result[0] == 200:
                server.answered[ask.text] += 1
        if result is None:  # Hang up.
            return
        status, content, headers = (*result, {})[:3]
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            content = json.dumps(content) if isinstance(content, dict) else content
            for chunk in [content] if isinstance(content, str) else content:
                self.wfile.write(chunk.encode())


class ChatServer(ThreadingHTTPServer):
    """`respond(ask)` gives a status, a body and perhaps headers."""

    request_queue_size = 64

    def __init__(self, respond=echo, delay=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.delay, self.lock = respond, delay, threading.Lock()
        self.asks, self.answered, self.in_flight, self.peak = [], Counter(), 0, 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
