"""Times a whole Python process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent


def timed(*arguments: object, **environment: str) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the largest process."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, usage.ru_maxrss / 1000
