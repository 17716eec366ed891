"""Several held-out sets in one evaluation. Each is read on its own, so `max_eval_batches` gives each as many."""

import hashlib
import json
from collections.abc import Callable, Mapping

from curate_train.data.feed import Source
from curate_train.loop.callbacks import Record


class HeldOutSets:
    """Each set has a name, which ends the names of its figures, and a weight in `eval_loss`."""

    def __init__(self, sets: Mapping[str, tuple[Source, float]]) -> None:
        self._sets = sets
        identity = [[name, source.fingerprint, weight] for name, (source, weight) in sets.items()]
        self.fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def figures(self, evaluate: Callable[[Source], Record]) -> Record:
        """The weights, and not the sets' sizes, decide how much each counts."""
        found = {name: evaluate(source) for name, (source, _) in self._sets.items()}
        terms = [(found[name]["eval_loss"], weight) for name, (_, weight) in self._sets.items() if weight]
        mean = None
        if all(loss is not None for loss, _ in terms):
            mean = sum(loss * weight for loss, weight in terms) / sum(weight for _, weight in terms)
        whole = {"eval_loss": mean, "eval_tokens": sum(own["eval_tokens"] for own in found.values())}
        return whole | {f"{figure}_{name}": value for name, own in found.items() for figure, value in own.items()}
