"""Which of torch's attention kernels a model may use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_lock = threading.Lock()
_users = 0
_was_enabled = False


@contextmanager
def varying_lengths() -> Iterator[None]:
    """Without cuDNN's kernel, which torch prefers on an H100: it is built anew for each shape, so for each new token.

    The switch belongs to the process, so the last thread to leave puts it back.
    """
    global _users, _was_enabled
    cuda = import_module("torch").backends.cuda
    with _lock:
        if not _users:
            _was_enabled = cuda.cudnn_sdp_enabled()
            cuda.enable_cudnn_sdp(False)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                cuda.enable_cudnn_sdp(_was_enabled)
