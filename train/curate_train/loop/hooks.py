"""How a model takes part in its own training, so that the loop need not know its method."""

from torch import Tensor, nn


class StepHooks:
    """What a model needs done around each optimizer step. `PeftModel.step_hooks()` gives one.

    Steps count from 1. Every rank calls it, with the same gradients.
    """

    def learning_rates(self) -> dict[nn.Parameter, float]:
        """Peak rates for some parameters, in the place of the run's."""
        return {}

    def before_run(self, total_steps: int) -> None:
        """Before any step, also of a run that resumes."""

    def before_step(self, step: int) -> None:
        """Before the step's forward passes."""

    def penalty(self) -> Tensor | None:
        """A function of the weights alone, which is added to the step's mean loss."""
        return None

    def after_update(self, step: int) -> None:
        """After the optimizer's step, while `.grad` holds what it was given. Not after a step that is skipped."""

    def after_step(self) -> None:
        """Whatever became of the step."""


def hooks_in(model: nn.Module) -> list[StepHooks]:
    offered = (getattr(type(module), "step_hooks", lambda _: None)(module) for module in model.modules())
    return [hooks for hooks in offered if hooks is not None]
