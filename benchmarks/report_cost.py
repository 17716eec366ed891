"""What the report adds to the job of curate_job.py. Usage: report_cost.py CORPUS_DIR

A run cannot leave the report out, so the other side has every part of it patched away. The two take turns.
"""

import statistics
import sys
import tempfile

from processes import HERE, timed

WITHOUT = """
import runpy, sys
from curate.engine import finish
from curate.ledger import Ledger
from curate.report.observed import Observed
Ledger.measure = Ledger._draw_examples = Observed.passed = Observed.to_json = finish.gather = lambda *_, **__: None
finish.render = lambda *_: ""
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def seconds_of(*prefix: str) -> float:
    """A run's files go before the next starts, or writing them to disk would slow that one."""
    with tempfile.TemporaryDirectory() as out:
        return timed(*prefix, HERE / "curate_job.py", sys.argv[1], out)[0]


if __name__ == "__main__":
    pairs = [(seconds_of(), seconds_of("-c", WITHOUT)) for _ in range(15)]
    added = sorted(a / b - 1 for a, b in pairs)
    seconds = " s with, ".join(f"{statistics.median(side):.2f}" for side in zip(*pairs, strict=True))
    print(f"{seconds} s without: {statistics.median(added):+.1%} ({added[0]:+.0%} to {added[-1]:+.0%})")
