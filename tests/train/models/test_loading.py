import shutil

import pytest
import torch
import transformers

from curate.errors import CurateError, InputError, SettingError
from curate_train import load_model, save_model
from curate_train.models.tokenizer import check_vocabulary, tokenizer_of
from tiny_llms import assert_identical, llm, weights, with_lora
from tiny_models import language_model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("base"))


def test_bad_arguments_are_named(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, settings, message in [
        ("./missing", {}, "no folder .*missing"),
        (tmp_path / "missing", {}, "no folder .*missing"),
        ("runs/first/model", {}, "no folder .*first"),
        (base / "config.json", {}, "is a file"),
        (None, {}, "a name on the hub or a folder"),
        (base, {"dtype": "bf16"}, "dtype must be .*bfloat16"),
        (base, {"dtype": torch.int8}, "dtype must be"),
        (base, {"device": "gpu"}, 'device must be .*"cuda"'),
    ]:
        with pytest.raises(CurateError, match=message):
            load_model(name, **settings)
    assert load_model(base, dtype="bfloat16", device=torch.device("cpu")).dtype == torch.bfloat16


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_model(model := llm(), "~/model")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert_identical(weights(load_model("~/model", dtype=torch.float32)), weights(model))


def test_a_model_is_not_saved_over_its_source(base, tmp_path):
    (tmp_path / "link").symlink_to(base)
    before = (base / "model.safetensors").read_bytes()
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    for model in (plain, load_model(base, quantize="nf4"), with_lora(load_model(base)).merge_and_unload()):
        with pytest.raises(SettingError, match="was loaded from"):
            save_model(model, tmp_path / "link")
    assert (base / "model.safetensors").read_bytes() == before


def test_a_model_and_an_adapter_do_not_share_a_folder(base, tmp_path):
    model = with_lora(load_model(base))
    model.save_adapters(tmp_path)
    shutil.copy(base / "config.json", tmp_path)
    assert load_model(tmp_path).active_adapter == "default"
    with pytest.raises(SettingError, match="holds an adapter"):
        save_model(merged := model.merge_and_unload(), tmp_path)
    merged.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="both a model and an adapter"):
        load_model(tmp_path)


@pytest.mark.parametrize("text", ["{", "{}", None])
def test_a_damaged_tokenizer_is_an_error(base, tmp_path, text):
    path = shutil.copytree(base, tmp_path / "model") / "tokenizer.json"
    path.unlink() if text is None else path.write_text(text)
    plain = transformers.AutoModelForCausalLM.from_pretrained(path.parent)
    for attempt in (lambda: load_model(path.parent), lambda: tokenizer_of(plain)):
        with pytest.raises(InputError, match=r"tokenizer of .* could not be loaded"):
            attempt()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_without_a_tokenizer_a_warning_says_that_ids_go_unchecked(tmp_path, caplog, kind):
    llm(kind).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert model.tokenizer is None
    check_vocabulary(model, "out", {})
    assert "has no tokenizer" in caplog.text
