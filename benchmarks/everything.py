"""Runs every benchmark that needs no GPU, one after another. It takes over two hours, and 20 GB of disk.

Usage: everything.py DATA_DIR OUT_DIR [NAME ...]    by default, every name in `COMMANDS`
Each one's output goes to OUT_DIR/NAME.txt. Those that have one are not run again, and a failure stops no other.
"""

import subprocess
import sys
import time
from pathlib import Path

from processes import HERE

COMMANDS = {
    "corpus": "debian_corpus.py {corpus}",
    "whole-job": "whole_job.py {corpus}",
    "tokenizing": "tokenizing.py {corpus} {data}",
    "chat-packing": "chat_packing.py {corpus} {data}",
    "first-step": "first_step.py {data}",
    "stages": "stages.py {corpus} {data}/benchmarks/gsm8k_test.jsonl",
    "report-cost": "report_cost.py {corpus}",
    "scale": "scale.py {corpus} {out}/scratch",
    "accuracy": "accuracy.py {corpus} {data}/web/c4_*.jsonl.gz",
    "boilerplate": "boilerplate.py 10 {corpus}/part-4.jsonl {corpus}/part-5.jsonl",
    "inspect": "inspect_estimates.py {corpus} {data}/near_duplicates {data}/instruct {data}/chat {data}/web",
    "pii": "pii.py {data} --accuracy --speed",
    "text-accuracy": "text_accuracy.py {data}",
    "text-speed": "text_accuracy.py {data} --speed",
    "models": "models.py {data} leaks duplicates index toxicity",
    "loaders": "loaders.py",
    "sft": "sft.py {data} 2",
    "head": "head.py",
    "adapters": "adapters.py {data}",
    "qlora": "qlora.py {data}",
    "serving": "serving.py",
    "transfer": "transfer.py {data}",
    **{f"{job}-speed": f"alignment_speed.py {{data}} {job}" for job in ("dpo-dialogues", "dpo-essays", "grpo")},
    **{f"{job}-learning": f"alignment_learning.py {{data}} {job}" for job in ("dpo", "reward-model", "grpo")},
    "vlm-grpo": "vlm_grpo.py",
    "distillation": "distillation.py {data}",
    "pretraining": "pretraining.py {data}",
    "adam8bit-step": "adam8bit.py step",
    "adam8bit-loss": "adam8bit.py loss {data}",
    "fp8": "fp8.py {data} --precisions bf16 fp8 --seeds 0 1",
    "quantization": "quantization.py {data}",
    "strategies": "strategies.py --steps 4",
    "strategies-compiled": "strategies.py --steps 4 compile recipe",
    "curation-pays": "curation_pays.py {data}",
}


def run(name: str, data: Path, out: Path) -> bool:
    """The output gets its name only if the run ends well."""
    result, log = out / f"{name}.txt", out / f"{name}.log"
    if result.exists():
        return True
    script, *words = (word.format(data=data, out=out, corpus=out / "corpus") for word in COMMANDS[name].split())
    print(f"{name}: ", end="", flush=True)
    start = time.perf_counter()
    with log.open("w") as file:
        failed = subprocess.run([sys.executable, "-u", HERE / script, *words], stdout=file, stderr=file).returncode
    print(f"FAILED, see {log}" if failed else f"{time.perf_counter() - start:.0f} s, in {log.rename(result)}")
    return not failed


def main(data: Path, out: Path, names: list[str]) -> None:
    if unknown := [name for name in names if name not in COMMANDS]:
        sys.exit(f"There is no benchmark {unknown[0]!r}. The names are: {', '.join(COMMANDS)}.")
    names = names or list(COMMANDS)
    if any("{corpus}" in COMMANDS[name] for name in names):
        names = list(dict.fromkeys(["corpus", *names]))
    out.mkdir(parents=True, exist_ok=True)
    if failed := [name for name in names if not run(name, data, out)]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
