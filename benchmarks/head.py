"""The output head and its loss, forward and backward, beside torch's own. The sizes are SmolLM2-135M's.

Usage: head.py [TARGETS]    default 1,024
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from training import describe_machine

from curate_train.losses.logprobs import Head, token_logprobs
from curate_train.precision.policy import choose_device, choose_dtype

WIDTH, VOCABULARY, REPEATS = 576, 49152, 5
LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "curate": lambda hidden, weight, targets: -token_logprobs(hidden, Head(weight), targets).mean(),
    "whole logits": lambda hidden, weight, targets: functional.cross_entropy((hidden @ weight.T).float(), targets),
    "linear_cross_entropy, chunked": lambda hidden, weight, targets: functional.linear_cross_entropy(
        hidden, weight, targets, options=torch.nn.LinearCrossEntropyOptions()
    ),
}


def main(count: int) -> None:
    device = choose_device("auto")
    dtype = choose_dtype("auto", device)
    print(f"{describe_machine()}, {dtype}")
    hidden = torch.randn(count, WIDTH, dtype=dtype, device=device, requires_grad=True)
    targets = torch.randint(VOCABULARY, (count,), device=device)
    for trains in (False, True):
        weight = (0.05 * torch.randn(VOCABULARY, WIDTH, dtype=dtype, device=device)).requires_grad_(trains)
        seconds: dict[str, list[float]] = {name: [] for name in LOSSES}
        for _ in range(REPEATS):
            for name, loss in LOSSES.items():
                start = time.perf_counter()
                float(torch.autograd.grad(loss(hidden, weight, targets), [hidden, weight][: 1 + trains])[0][0, 0])
                seconds[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        for name, median in medians.items():
            head = "a head that trains" if trains else "a frozen head"
            print(f"{head:20} {name:30} {median:6.3f} s {median / medians['curate']:5.2f}x our time")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1024)
