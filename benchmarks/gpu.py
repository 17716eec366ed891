"""Every test and benchmark that needs a GPU, from a bare checkout, in under ten minutes.

It needs torch, triton, transformers and pyarrow, installs and downloads nothing, and goes on after a failure.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "train"), str(ROOT / "kernels")]

from gpu_checks.report import summary  # noqa: E402
from gpu_checks.worker import Result, Worker  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="run the checks whose names match")
    parser.add_argument(
        "--without", type=re.compile, default="^$", metavar="REGEX", help="leave out those whose names match"
    )
    parser.add_argument("--seconds", type=float, default=540, help="stop after so long (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures here, after each check")
    parser.add_argument("--cpu", action="store_true", help="rehearse at tiny sizes, in Triton's interpreter")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", CURATE_TRITON="none", TRITON_INTERPRET=str(int(options.cpu)))

    results: list[Result] = []
    with Worker("gpu_checks.catalog", "cpu" if options.cpu else "cuda", options.seconds) as worker:
        machine, names = worker.start()
        print(machine, flush=True)
        chosen = [name for name in names if options.only.search(name) and not options.without.search(name)]
        if not chosen:
            parser.error(f"No check is left. They are: {'; '.join(names)}")
        for name in chosen:
            results.append(result := worker.run(name))
            print(f"{result.status:8} {result.seconds:4.0f} s  {name}  {result.reason}", flush=True)
            if options.json is not None:
                options.json.parent.mkdir(parents=True, exist_ok=True)
                options.json.write_text(json.dumps({"machine": machine, "results": [*map(vars, results)]}, indent=1))
    print(f"\n{machine}\n\n{summary(results, names, on_gpu=not options.cpu)}")
    return int(any(result.status in ("failed", "not run") for result in results))


if __name__ == "__main__":
    sys.exit(main())
