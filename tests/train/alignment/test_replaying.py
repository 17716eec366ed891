"""Sampling from recorded steps gives the completions of plain sampling. On a CPU the step is run, not replayed."""

import pytest
import torch

import curate_train
import tiny_vlms
from curate_train import CachedRollouts, PeftModel, RolloutPrompt, Sampling
from curate_train.rollouts import recording, replaying
from tiny_alignment import prompts, trainer
from tiny_llms import disturbed, llm, with_lora

ASKED = [RolloutPrompt(row["prompt_ids"], seed) for seed, row in enumerate(prompts(4))]
SAMPLING = Sampling(group_size=5, max_new_tokens=20, stop_ids=(60, 61, 62, 63))
WIDE = {"sliding_window": 64}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(replaying, "STRETCH", 5)
    monkeypatch.setattr(replaying, "FEWEST_STEPS", 2)
    if request.param == "cpu":
        monkeypatch.setattr(recording, "can_record", lambda _: True)
        monkeypatch.setattr(recording, "record", lambda function, _: function)
    return request.param


@pytest.fixture
def replays(device, monkeypatch):
    """One entry for each step that came from a recording."""
    made, advance = [], replaying._Stretch.advance
    monkeypatch.setattr(replaying._Stretch, "advance", lambda *given: made.append(1) or advance(*given))
    return made


def assert_samples_as_usual(model, device):
    model = model.to(device).eval()
    expected = CachedRollouts(cuda_graphs=False).generate(model, ASKED, SAMPLING)
    lengths = {len(each.ids) for group in expected for each in group}
    assert len(lengths) > 3 and max(lengths) == 20
    for _ in range(2):
        assert CachedRollouts().generate(model, ASKED, SAMPLING) == expected


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("llama", "qwen2", "qwen3", "gpt2", "cohere", "granite", "olmo2")),
        *((kind, WIDE) for kind in ("mistral", "gemma3_text")),
    ],
)
def test_rows_stop_and_stretches_end(kind, settings, device, replays, caplog):
    assert_samples_as_usual(with_lora(llm(kind, **settings)), device)
    # Of 19 steps, the first, the 7th, the 13th and the last are plain.
    assert len(replays) == 2 * 15 and "CUDA graph" not in caplog.text


def test_eager_attention(device, replays):
    model = llm("gemma2", **WIDE)
    model.set_attn_implementation("eager")
    assert_samples_as_usual(model, device)
    assert replays


@pytest.mark.parametrize("name", ["QLora", "Dora", "Loha", "Lokr", "Vera", "IA3", "Adapter", "PrefixTuning"])
def test_adapters(name, device, replays):
    assert_samples_as_usual(disturbed(PeftModel(llm(), getattr(curate_train, f"{name}Config")())), device)
    assert replays or name in ("Adapter", "PrefixTuning")


@pytest.mark.parametrize("kind", ["mistral", "lfm2", "hooked"])
def test_a_narrow_window_a_state_or_a_hook_rules_it_out(kind, device, replays, caplog):
    model = llm("llama" if kind == "hooked" else kind)
    if kind == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    assert_samples_as_usual(model, device)
    assert not replays and "CUDA graph" not in caplog.text


@pytest.mark.parametrize("window", [12, 64])
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_window_that_the_cache_does_not_show(window, device, replays, monkeypatch):
    monkeypatch.setattr(replaying, "agree", lambda *_: True)
    model = llm("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=window)
    assert_samples_as_usual(with_lora(model), device)
    assert bool(replays) == (window == 64)


def heated_by(model, heat):
    forward = model.forward

    def heated(**given):
        output = forward(**given)
        output.logits = output.logits * heat(output)
        return output

    model.forward = heated
    return model


@pytest.mark.parametrize(
    ("heat", "cause"),
    [
        (lambda output: 9 / output.past_key_values.get_seq_length(), "it counts the tokens in its cache"),
        (lambda output: 9 / output.past_key_values.layers[0].keys.shape[2], "its logits differ"),
    ],
)
def test_a_step_that_depends_on_the_cache_length_is_given_up_with_one_warning(heat, cause, device, replays, caplog):
    assert_samples_as_usual(heated_by(llm(), heat), device)
    assert not replays and caplog.text.count(cause) == 1


@pytest.mark.gpu
def test_a_step_that_reads_from_the_gpu_is_given_up_and_harms_nothing(caplog):
    assert_samples_as_usual(heated_by(llm(), lambda output: float(output.logits.isfinite().all())), "cuda")
    assert caplog.text.count("CUDA graph") == 1
    assert torch.randn(1000, device="cuda").std() > 0.8


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bloom", "mixtral"])
def test_other_kinds_of_model(kind):
    assert_samples_as_usual(llm(kind), "cuda")


@pytest.mark.gpu
def test_memory_does_not_grow_from_round_to_round():
    model, reserved = llm().cuda().eval(), []
    for _ in range(6):
        CachedRollouts().generate(model, ASKED, SAMPLING)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


@pytest.mark.usefixtures("no_reports")
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"precision": "bf16", "gradient_checkpointing": True}])
def test_a_trainer_replays_with_the_weights_of_each_round(settings, device, replays):
    def rewards(**rollouts):
        own = {"device": device, "max_new_tokens": 8, "max_steps": 3} | settings
        grpo = trainer("GRPO", with_lora(llm()), {"rollouts": CachedRollouts(**rollouts)}, **own)
        return [record["reward"] for record in grpo.train(prompts(24)).history]

    assert rewards() == pytest.approx(rewards(cuda_graphs=False), abs=0.15 if settings else 1e-6)
    assert replays


@pytest.mark.gpu
@pytest.mark.usefixtures("no_reports")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("settings", [{"precision": "fp16"}, {"precision": "fp8"}, {"compile": True}])
def test_with_the_other_settings_of_the_loop(settings, device, replays):
    test_a_trainer_replays_with_the_weights_of_each_round(settings, device, replays)


@pytest.mark.usefixtures("no_reports")
@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_with_images(kind, device, replays):
    def rewards(**rollouts):
        own = {"device": device, "max_new_tokens": 8, "max_steps": 2, "batch_size": 4}
        grpo = tiny_vlms.trainer(tiny_vlms.vlm(kind), {"rollouts": CachedRollouts(**rollouts)}, **own)
        return [record["reward"] for record in grpo.train(tiny_vlms.questions(8)).history]

    assert rewards() == rewards(cuda_graphs=False) and replays
