"""What a model makes of replies to prompts."""

from torch import Tensor

from curate_train.data.replies import Replies
from curate_train.forward.packed import PackedModel


def states_at(model: PackedModel, replies: Replies, places: Tensor) -> Tensor:
    model.check_ids(replies.input_ids, replies.lengths, replies.origins)
    return model.states(replies.input_ids, replies.lengths, places)


def reply_logprobs(model: PackedModel, replies: Replies, temperature: float = 1.0) -> Tensor:
    """One for each token of the replies."""
    states = states_at(model, replies, replies.targets - 1)
    return model.logprobs(states, replies.input_ids[replies.targets], temperature)
