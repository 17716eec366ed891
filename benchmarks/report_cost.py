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

if __name__ == "__main__":
    pairs = []
    for _ in range(15):
        with tempfile.TemporaryDirectory() as out:
            job = (HERE / "curate_job.py", sys.argv[1])
            pairs.append((timed(*job, f"{out}/with")[0], timed("-c", WITHOUT, *job, f"{out}/without")[0]))
    added = sorted(a / b - 1 for a, b in pairs)
    seconds = " s with, ".join(f"{statistics.median(side):.2f}" for side in zip(*pairs, strict=True))
    print(f"{seconds} s without: {statistics.median(added):+.1%} ({added[0]:+.0%} to {added[-1]:+.0%})")
