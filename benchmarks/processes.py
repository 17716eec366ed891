"""Times a whole Python process."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# A process's peak memory starts at its parent's, so a small process stands between the two.
_BETWEEN = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.executable, sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1000)
sys.exit(status != 0)
"""


def timed(*arguments: object, **environment: str) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the largest process."""
    command = [sys.executable, "-c", _BETWEEN, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, megabytes = map(float, done.stdout.split())
    return seconds, megabytes
