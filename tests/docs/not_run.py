"""What the tests do not run, and why. `test_syntax.py` still checks its syntax, names and flags."""

import re

# By a part of the command or of the Python block.
EXAMPLES = {
    "--ray ": "It needs a cluster of machines. tests/executors runs one on loopback.",
    "RayExecutor(": "Likewise.",
}
# Shell commands other than ours, by program.
PROGRAMS = {
    "make": "It installs packages. The commands of `make demo` are on train-cli.md, and run from there.",
    "pip": "It installs packages.",
    "python": "The benchmarks need the public data, real models or a GPU.",
    "ray": "It needs a cluster of machines.",
    "scontrol": "It needs Slurm.",
    "srun": "It needs Slurm.",
    "torchrun": "It needs eight GPUs, or several machines. tests/train/cli runs two processes on loopback.",
}


def reason(text):
    return next((why for part, why in EXAMPLES.items() if part in text), None)


def program_of(command):
    """Of `name=$(program ...)` too."""
    inner = re.match(r"\w+=\$\((\S+)", command.text)
    return inner[1] if inner else command.words[0]
