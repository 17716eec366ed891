"""Tiny teachers and students, and distillation's loss written plainly, from the models' own outputs."""

import copy

import torch
from torch.nn.functional import cross_entropy, kl_div, mse_loss, rms_norm

from curate_train import DistillationConfig, DistillationTrainer
from tiny_llms import llm, trainable, weights

WIDE = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6}


def teacher_of(kind="llama", **settings):
    """Wider and deeper than `llm`, with more heads."""
    return llm(kind, seed=5, **WIDE | settings)


def distil(student, teacher=None, callbacks=(), optimizer=None, rollouts=None, **settings):
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "num_epochs": 1}
    config = DistillationConfig(**usual | settings)
    others = {"callbacks": callbacks, "optimizer": optimizer, "rollouts": rollouts}
    return DistillationTrainer(student, config, teacher=teacher, **others)


def one_step(student, teacher, rows, **settings):
    """The trainer, its record, and the gradient of each weight, found from a step of SGD that is then undone."""
    usual = {"learning_rate": 1.0, "max_grad_norm": None, "max_steps": 1, "batch_size": len(rows)}
    trainer = distil(student, teacher, optimizer=torch.optim.SGD, **usual | settings)
    both = torch.nn.ModuleList([student, trainer.projections])
    before = weights(both)
    record = trainer.train(rows).history[0]
    found = {name: before[name] - weight.detach() for name, weight in trainable(both).items()}
    both.load_state_dict(before)
    return trainer, record, found


def _outputs(model, ids, maps):
    if maps:
        model.set_attn_implementation("eager")
    return model(input_ids=ids[None], use_cache=False, output_hidden_states=True, output_attentions=maps)


def plain_parts(trainer, teacher, rows):
    """Each part's mean over all targets, one row at a time, with whole logits and eager attention."""
    config, parts = trainer.config, {"kl": [], "hard_label_loss": [], "feature_loss": [], "attention_loss": []}
    teacher = copy.deepcopy(teacher).eval().requires_grad_(False)
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        ours, theirs = (_outputs(model, ids, config.attention_loss_weight > 0) for model in (trainer.model, teacher))
        for place in (place - 1 for place, is_target in enumerate(row["loss_mask"]) if is_target and place):
            back = place - len(ids)
            q, p = ((each.logits[0, back] / config.temperature).log_softmax(0) for each in (ours, theirs))
            parts["kl"].append(kl_div(*((p, q) if config.reverse_kl else (q, p)), log_target=True, reduction="sum"))
            parts["hard_label_loss"].append(cross_entropy(ours.logits[0, back], ids[place + 1]))
            layers = config.student_layers_for_feature or (), config.teacher_layers_for_feature or ()
            for own, other, matcher in zip(*layers, trainer.projections, strict=True):
                h, g = ours.hidden_states[own][0, back], theirs.hidden_states[other][0, back]
                if config.normalize_features:
                    h, g = rms_norm(h, h.shape, eps=1e-6), rms_norm(g, g.shape, eps=1e-6)
                parts["feature_loss"].append(mse_loss(h if len(h) == len(g) else matcher.projection(h), g))
            layers = config.student_layers_for_attention or (), config.teacher_layers_for_attention or ()
            for own, other in zip(*layers, strict=True):
                a = ours.attentions[own - 1][0, :, place, : place + 1]
                b = theirs.attentions[other - 1][0, :, place, : place + 1]
                parts["attention_loss"].append(mse_loss(a, b) if len(a) == len(b) else mse_loss(a.mean(0), b.mean(0)))
    parts = {name: torch.stack(terms).mean() for name, terms in parts.items() if terms}
    factors = {
        "kl": config.kl_loss_weight * config.temperature**2,
        "hard_label_loss": config.hard_label_weight,
        "feature_loss": config.feature_loss_weight,
        "attention_loss": config.attention_loss_weight,
    }
    parts = {name: value for name, value in parts.items() if factors[name]}
    return parts | {"loss": sum(factors[name] * value for name, value in parts.items())}
