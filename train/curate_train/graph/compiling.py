"""Running a model's blocks through torch.compile, for the passes that compute gradients.

All blocks share one whole graph, in which the number of tokens is a variable. A pass without gradients (evaluation,
rollouts, the reference) stays eager: it has caches and shapes of its own, each of which would compile again.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch.fx.experimental._config
from torch import Tensor, nn
from transformers import Cache

from curate.errors import SettingError
from curate_train.forward import traced
from curate_train.forward.blocks import blocks_in, checkpointing_off, forwarding
from curate_train.graph import opaque
from curate_train.models.parts import find_transformer

# For each mode, format and kind of mask. Blocks that differ from the others each get one more.
_SPARE_GRAPHS = 16
_NOT_ONE_GRAPH = {
    "prefix_tuning": "each block looks up its own prefix",
    "dylora": "its rank changes from step to step",
}
_HOOKS = " Its layers have hooks, which transformers leaves there after any call with output_hidden_states."


@contextmanager
def compiled(model: nn.Module, backend: str | Callable[..., Any] = "inductor") -> Iterator[None]:
    """Within it, each block is compiled whenever gradients are on. What cannot be is an error, never a slow run.

    Args:
        model: A transformers model, wrapped or not, already on its device. Call it with `use_cache=False`.
        backend: As for `torch.compile`.
    """
    blocks, transformer = blocks_in(model, "compile"), find_transformer(model)
    config = None if transformer is None else transformer.config.get_text_config()
    if transformer is not None and config is not transformer.config:
        # An image encoder's shapes depend on the images' values.
        blocks = blocks_in(transformer.get_decoder(), "compile")
    _check_model(model, blocks)
    _check_backend(backend, {weight.device.type for block in blocks for weight in block.parameters()})
    with ExitStack() as stack:
        layers = [layer for block in blocks for layer in block.modules() if hasattr(type(layer), "while_compiled")]
        checks = {stack.enter_context(type(layer).while_compiled(layer)) for layer in layers}  # type: ignore[attr-defined]
        run = _Compiler(backend, _SPARE_GRAPHS + len(blocks), config, checks).run
        stack.enter_context(forwarding({block: partial(run, block) for block in blocks}))
        yield


def _traced(block: nn.Module, arguments: list[Any], keywords: dict[str, Any]) -> tuple[Any, bool]:
    return type(block).forward(block, *arguments, **keywords), torch.compiler.is_compiling()


class _Compiler:
    def __init__(self, backend: Any, limit: int, config: Any, checks: set[Callable[[], None]]) -> None:
        self._limit, self._config, self._checks = limit, config, checks
        # Graphs and their limit belong to a code object. With its own, a run inherits none from earlier ones.
        own = FunctionType(_traced.__code__.replace(), globals())
        # To decide whether to pad a product, Inductor would compile again for several ranges of the number of tokens.
        options: Any = {"shape_padding": False} if backend == "inductor" else None
        self._compiled = torch.compile(own, backend=backend, fullgraph=True, dynamic=True, options=options)

    def run(self, block: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        values = [*arguments, *keywords.values()]
        if not torch.is_grad_enabled() or traced.is_aside(self._config, values):
            return type(block).forward(block, *arguments, **keywords)
        if any(isinstance(each, Cache) for each in values):
            raise SettingError("compile: a block that fills a key-value cache is not compiled. Pass use_cache=False.")
        for check in self._checks:
            check()
        # Behind frozen embeddings the first block would need a graph of its own.
        states = values[0]
        if isinstance(states, Tensor) and not states.requires_grad and any(w.requires_grad for w in block.parameters()):
            values[0] = states.detach().requires_grad_()
        with traced.outside_graph(block, values, opaque.attend) as (values, attentions), opaque.serving(attentions):
            named = dict(zip(keywords, values[len(arguments) :], strict=True))
            return self._call(block, values[: len(arguments)], named)

    def _call(self, block: nn.Module, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            # For each call, as these settings belong to a thread, and a block may run again in autograd's.
            with (
                torch._dynamo.config.patch(
                    recompile_limit=self._limit, specialize_float=True, skip_nnmodule_hook_guards=False
                ),
                # Merged with the forward pass's, the weight that the backward pass unpacks would be kept instead.
                torch._functorch.config.patch(cse=False, backward_pass_autocast="off"),
                # A first pack as long as the model is wide must not tie the two together.
                torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                output, was_compiled = self._compiled(block, arguments, keywords)
        except torch._dynamo.exc.FailOnRecompileLimitHit as error:
            raise SettingError(
                f"compile: {type(block).__name__} was compiled {self._limit} times, and needs yet another graph. "
                "TORCH_LOGS=recompiles shows what keeps changing. Or turn compile off."
            ) from error
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            hint = _HOOKS * any(each._forward_hooks for each in block.modules() if each is not block)
            raise SettingError(
                f"compile: {type(block).__name__} cannot be made one graph ({cause:.300}).{hint} Turn compile off."
            ) from error
        if not was_compiled:
            raise SettingError("compile: torch.compile is switched off, as by TORCH_COMPILE_DISABLE. Turn compile off.")
        return output


def _check_model(model: nn.Module, blocks: list[nn.Module]) -> None:
    active = getattr(model, "active_adapter", None)
    config = getattr(model, "peft_config", {}).get(active) if isinstance(active, str) else None
    if config is not None and (method := config.peft_type.value.lower()) in _NOT_ONE_GRAPH:
        raise SettingError(f"compile cannot go with {method}: {_NOT_ONE_GRAPH[method]}. Turn compile off.")
    if any(block.gradient_checkpointing for block in blocks):
        raise SettingError(
            "compile cannot go with transformers' own gradient checkpointing. Call "
            f"{checkpointing_off()}, and use gradient_checkpointing=True or recomputing(model)."
        )
    if any("forward" in vars(block) for block in blocks):
        raise SettingError("compile: the blocks' forward is replaced already. Compile once, and before recomputing.")


def _check_backend(backend: object, devices: set[str]) -> None:
    if not callable(backend) and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise SettingError(f"compile: backend must be a function or the name of one of torch's, not {backend!r}.")
    if backend != "inductor":
        return
    if "cpu" in devices:
        from torch._inductor.cpp_builder import get_cpp_compiler

        try:
            get_cpp_compiler()
        except RuntimeError as error:
            raise SettingError(
                "compile needs a C++ compiler, and none was found. Install one (`apt install g++`), name it in the "
                "variable CXX, or turn compile off."
            ) from error
    if "cuda" in devices and find_spec("triton") is None:
        raise SettingError("compile needs Triton on a GPU. Run `pip install triton`, or turn compile off.")
    if "cuda" in devices and not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise SettingError(
            "compile needs a C compiler for Triton, and none was found. Install one (`apt install gcc`), name it in "
            "the variable CC, or turn compile off."
        )
