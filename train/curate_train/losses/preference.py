"""Losses on preferences, one term for each row. A tensor of shape [pairs, 2] has the chosen reply first.

`log_ratios` are log π(reply) − log reference(reply), and `logprobs` log π(reply), each summed over the reply's tokens.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, relu


def margin(scores: Tensor) -> Tensor:
    return scores[:, 0] - scores[:, 1]


def bradley_terry_loss(scores: Tensor, label_smoothing: float = 0.0, required_margin: float = 0.0) -> Tensor:
    """−(1 − ε) log σ(d) − ε log σ(−d), with d = chosen − rejected − required_margin.

    On β · log_ratios it is DPO (Rafailov et al., 2023), and on β · logprobs / length SimPO (Meng et al., 2024).
    """
    lead = margin(scores) - required_margin
    return -(1 - label_smoothing) * logsigmoid(lead) - label_smoothing * logsigmoid(-lead)


def hinge_loss(scores: Tensor) -> Tensor:
    """SLiC (Zhao et al., 2023): max(0, 1 − (chosen − rejected))."""
    return relu(1 - margin(scores))


def ipo_loss(mean_log_ratios: Tensor, beta: float) -> Tensor:
    """IPO (Azar et al., 2023): (chosen − rejected − 1 / 2β)², on log-ratios that are means over the tokens."""
    return (margin(mean_log_ratios) - 1 / (2 * beta)).square()


def log_odds(mean_logprobs: Tensor) -> Tensor:
    """log p / (1 − p), which ORPO (Hong et al., 2024) compares. A p that has rounded to 1 is held just below it."""
    logprobs = mean_logprobs.clamp(max=-torch.finfo(torch.float32).eps)
    return logprobs - torch.log(-torch.expm1(logprobs))


def kto_loss(log_ratios: Tensor, desirable: Tensor, kl: float, beta: float, weights: tuple[float, float]) -> Tensor:
    """KTO (Ethayarajh et al., 2024): w₊ σ(−β (r − kl)) for a desirable reply, and w₋ σ(β (r − kl)) for the others."""
    gain = beta * (log_ratios - kl)
    return torch.where(desirable, weights[0] * torch.sigmoid(-gain), weights[1] * torch.sigmoid(gain))
