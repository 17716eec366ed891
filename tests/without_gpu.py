"""Triton kernels on a machine with no GPU: run in the interpreter, or compiled for an H100.

Within either context every kernel is switched on, for tensors on the CPU too. Launch the kernels as usual.
TRITON_INTERPRET would not serve, as it is read at import and so decides for the whole process.
"""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language import core
from triton.runtime import JITFunction, interpreter

from curate_train.fused import switch

SHARED_BYTES = 227 * 1024  # The most that a block gets on sm_90.
_interpreted = cache(interpreter.InterpretedFunction)


@contextmanager
def _switched_on():
    with patch.dict(os.environ, {switch.VARIABLE: "all"}), patch.object(switch, "_can_launch", lambda device: True):
        yield


@contextmanager
def _language_interpreted():
    """The interpreter rewrites the language in place, and leaves some of that behind, where it breaks the compiler."""
    before = {
        each: dict(vars(each)) for each in (tl, core, tl.math, core.tensor, core.dtype, core.tensor_descriptor_base)
    }
    interpreter._patch_lang(_language_interpreted.__wrapped__)
    try:
        yield
    finally:
        for owner, own in before.items():
            for name, value in list(vars(owner).items()):
                if name not in own:
                    delattr(owner, name)
                elif value is not own[name]:
                    setattr(owner, name, own[name])


@contextmanager
def interpreted():
    """Gives the list of the names of the kernels launched. Use FP32 and FP16: the interpreter gets BF16 wrong.

    In a kernel write `tl.sum(x)`, not `x.sum()`.
    """
    launched = []

    def run(kernel, *arguments, **options):
        launched.append(kernel.__name__)
        return _interpreted(kernel.fn).run(*arguments, **options)

    def call(function, *arguments, **keywords):
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    # NumPy would warn of the infinities in lanes that are masked out.
    quiet = np.errstate(all="ignore")
    with _switched_on(), _language_interpreted(), patch.multiple(JITFunction, run=run, __call__=call), quiet:
        yield launched


@contextmanager
def compiled_for_sm90():
    """Each launch compiles to machine code just as it would on an H100, and runs nothing. Meta tensors will do.

    Gives the list of the compiled kernels, which have `.name` and `.asm["ptx"]`. One that would not fit, or that spills
    registers, fails.
    """
    kernels, own = [], JITFunction.run
    h100 = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def run(kernel, *arguments, warmup, **options):
        if (compiled := own(kernel, *arguments, warmup=True, **options)) not in kernels:
            kernels.append(compiled)

    with ExitStack() as stack:
        stack.enter_context(_switched_on())
        stack.enter_context(patch("triton.runtime.jit.driver", SimpleNamespace(active=h100)))
        stack.enter_context(patch.object(JITFunction, "run", run))
        stack.enter_context(patch.dict(os.environ, TRITON_CACHE_DIR=stack.enter_context(tempfile.TemporaryDirectory())))
        yield kernels
    for kernel in kernels:
        used = resources(kernel)
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
        assert used["STACK"] == 0, f"{kernel.name} spills registers: {used}"


def resources(kernel):
    """What a thread uses: REG registers, and STACK bytes for those that did not fit."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", report)}
