import math
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from curate import CurateError, SequencePacker
from curate_train import (
    AttentionDistillationLoss,
    DistillationKLLoss,
    FeatureDistillationLoss,
    PeftModel,
    PrefixTuningConfig,
    PromptTuningConfig,
)
from curate_train.losses import blocks
from curate_train.losses.distillation import top_divergence
from curate_train.objectives import distillation
from tiny_llms import VOCAB, counting, disturbed, gradients, llm, with_lora
from tiny_teaching import distil, one_step, plain_parts, teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
# Two begin alike, and so share their first tokens in a pack. One has no target, and one has two replies.
ROWS = [
    *counting(5),
    {"input_ids": [*range(1, 15)], "loss_mask": [False] * 3 + [True] * 11},
    {"input_ids": [3, 4, 5], "loss_mask": [False] * 3},
    {"input_ids": [*range(1, 12), 40, 41], "loss_mask": [False] * 2 + [True] * 3 + [False] * 4 + [True] * 4},
]
FEATURES = {
    "feature_loss_weight": 0.1,
    "student_layers_for_feature": [0, 1, 2],
    "teacher_layers_for_feature": [0, 2, 3],
}
MAPS = {"attention_loss_weight": 20, "student_layers_for_attention": [1, 2], "teacher_layers_for_attention": [3, 1]}
ALL = {"kl_loss_weight": 0.7, "hard_label_weight": 0.1, **FEATURES, **MAPS}
TWIN = {"hidden_size": 32, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_LOGITS", (32 * VOCAB, 5 * VOCAB))
    monkeypatch.setattr(blocks, "_WEIGHT_ROWS", 24)
    monkeypatch.setattr(distillation, "_QUERIES", 4)


def assert_as_plain(student, teacher, data=ROWS, **settings):
    trainer, record, found = one_step(student, teacher, data, **settings)
    parts = plain_parts(trainer, teacher, ROWS)
    assert {name: record[name] for name in parts} == pytest.approx({n: v.item() for n, v in parts.items()}, rel=1e-4)
    expected = gradients(torch.nn.ModuleList([student, trainer.projections]), parts["loss"])
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=5e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0, "reverse_kl": True},
        {"kl_loss_weight": 0, "hard_label_weight": 1},
        {"kl_loss_weight": 0, **FEATURES},
        {"kl_loss_weight": 0, **FEATURES, "normalize_features": True},
        {"kl_loss_weight": 0, **MAPS},
        ALL,
        {**ALL, "gradient_checkpointing": True, "reverse_kl": True},
        {**ALL, "batch_size": 1, "gradient_accumulation_steps": 8},
        {**ALL, "pass_tokens": 20, "fuse_layers": False},
    ],
    ids=str,
)
def test_each_loss_and_its_gradient_equal_the_plain_ones(settings):
    assert_as_plain(llm(), teacher_of(), **settings)


def test_with_equal_widths_and_heads_nothing_is_projected_or_averaged():
    assert not list(distil(llm(), teacher_of(**TWIN), **ALL).projections.parameters())
    assert_as_plain(llm(), teacher_of(**TWIN), **ALL)


def test_packs_give_what_their_sequences_give_alone():
    packs = SequencePacker(max_length=40)(ROWS)
    assert len(packs) < 4
    assert_as_plain(llm(), teacher_of(), packs, **ALL)


@pytest.mark.parametrize(("student", "teacher"), [("gemma2", "mistral"), ("gpt2", "granite"), ("cohere", "gpt2")])
def test_windows_caps_and_scales(student, teacher):
    assert_as_plain(llm(student), teacher_of(teacher), **ALL)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]])
def test_the_student_may_have_adapters(targets):
    assert_as_plain(with_lora(llm(), target_modules=targets), with_lora(teacher_of()), **ALL)


@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_the_student_may_have_virtual_tokens(method):
    student = disturbed(PeftModel(llm(), method(num_virtual_tokens=3)))
    assert_as_plain(student, teacher_of(), hard_label_weight=0.5, **FEATURES)
    assert 0 < one_step(student, teacher_of(), ROWS, **MAPS)[1]["attention_loss"] < 1


def test_a_model_that_cannot_pack_has_all_but_attention():
    assert_as_plain(llm("bloom"), teacher_of(), hard_label_weight=0.5, **FEATURES)
    with pytest.raises(CurateError, match="attention maps of BloomForCausalLM cannot be read"):
        one_step(llm("bloom"), teacher_of(), ROWS, **MAPS)


def test_a_head_with_a_bias():
    student = llm()
    student.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, VOCAB))
    assert_as_plain(student, teacher_of())


def test_bf16_is_near_fp32():
    _, narrow, ours = one_step(llm(), teacher_of(), ROWS, precision="bf16", **ALL)
    _, wide, theirs = one_step(llm(), teacher_of(), ROWS, **ALL)
    assert narrow["loss"] == pytest.approx(wide["loss"], rel=0.02)
    ours, theirs = (torch.cat([each.flatten() for each in found.values()]) for found in (ours, theirs))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_no_tensor_has_a_row_of_logits_for_every_target():
    class Tallest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (101,):
                self.rows = max(self.rows, result.numel() // 101)
            return result

    rows = counting(64)
    trainer = distil(llm(vocab_size=101), teacher_of(vocab_size=101), batch_size=64, fuse_layers=False)
    with Tallest() as tallest:
        trainer.train(rows)
    # The teacher's head, transposed, is 48 by 101.
    assert tallest.rows <= 48 < sum(sum(row["loss_mask"]) for row in rows) / 5


def test_the_losses_by_hand():
    student, teacher = torch.tensor([[0.0, 0.0], [9.0, 1.0]]), torch.tensor([[2 * math.log(3), 0.0], [0.0, 5.0]])
    first = torch.tensor([True, False])
    forward = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert DistillationKLLoss(2.0)(student, teacher, first) == pytest.approx(4 * forward)
    assert DistillationKLLoss(2.0, reverse=True)(student, teacher, first) == pytest.approx(2 * math.log(4 / 3))
    assert FeatureDistillationLoss(2, 2)(student, student + torch.tensor([1.0, 3.0])) == 5
    ours = torch.tensor([[[[1.0, 0.0], [0.5, 0.5]]]])
    theirs = torch.tensor([[[[1.0, 0.0], [1.0, 0.0]], [[1.0, 0.0], [0.5, 0.5]]]])
    assert AttentionDistillationLoss()(ours, theirs) == (0 + 0.25**2) / 2
    assert AttentionDistillationLoss()(ours.repeat(1, 2, 1, 1), theirs) == (0 + 0.5**2 / 2) / 2
    with pytest.raises(CurateError, match=r"same positions and vocabulary.*\[2, 2\].*\[2, 1\]"):
        DistillationKLLoss()(student, teacher[:, :1])


def test_a_token_that_both_rule_out_costs_nothing():
    student = torch.tensor([[1.0, 2.0, -math.inf]], requires_grad=True)
    loss = DistillationKLLoss()(student, torch.tensor([[2.0, 1.0, -math.inf]]))
    assert loss.item() == pytest.approx(DistillationKLLoss()(student[:, :2], torch.tensor([[2.0, 1.0]])).item())
    assert torch.autograd.grad(loss, student)[0].isfinite().all()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_top_k_loss_rises_with_k_to_the_whole_one(seed, reverse):
    student, teacher = 3 * torch.randn(2, 1, 12, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    logprobs, ids = (teacher / 2).log_softmax(1).sort(descending=True)
    found = []
    for k in range(1, 13):
        stored = torch.cat([logprobs[:, :k], logprobs[:, k:].logsumexp(1, keepdim=True)], 1)
        found.append(4 * top_divergence(student, ids[:, :k], stored, 2, reverse).item())
    assert found[0] > 0 and all(after >= before - 1e-9 for before, after in pairwise(found))
    assert found[-1] == pytest.approx(DistillationKLLoss(2.0, reverse=reverse)(student, teacher).item())
