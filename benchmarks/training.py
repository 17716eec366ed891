"""What the training benchmarks share: the data, the machine's limits, and a fresh process for each run."""

import json
import os
import platform
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def dolly_rows(data: Path, count: int) -> list[dict[str, Any]]:
    """The first conversations of Dolly, as `input_ids` and `loss_mask`."""
    from curate import InstructionDataFormatter, Pipeline, Tokenize, read

    stages = [InstructionDataFormatter(), Tokenize(MODEL, max_length=2048)]
    table = Pipeline(read(data / "instruct/dolly_shard_0.json"), stages).collect()
    rows: list[dict[str, Any]] = table.select(["input_ids", "loss_mask"]).slice(0, count).to_pylist()
    return rows


def describe_machine() -> str:
    import torch

    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name, family = (re.search(rf"{field}\s*: (.*)", info) for field in ("model name", "cpu family"))
    cpu = f"{name[1]} (family {family[1]})" if name and family else platform.processor()
    return f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def matmul_peak(dtype: Any) -> float:
    """FLOP/s of the best of some large products."""
    import torch

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        float((a @ b)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def in_fresh_process(script: str, *arguments: object) -> dict[str, Any]:
    """Runs `script --run ARGUMENTS`, which must end by calling `report`."""
    command = [sys.executable, script, "--run", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    figures: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return figures


def report(**figures: Any) -> None:
    """Adds the peak memory in GB: the GPU's if one was used, and else all that the process had resident."""
    import torch

    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else _peak_resident_bytes()
    print("\n" + json.dumps({**figures, "memory": peak / 1e9}))


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # There ru_maxrss starts at what the parent process had.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
