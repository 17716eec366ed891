"""From a pipeline's output to an export, with the tokenizer and the template that the data was made with."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from curate import Map, Pipeline, SequencePacker, Tokenize
from curate.errors import InputError
from curate_train import Loader, load_model, save_model
from tiny_llms import assert_identical, llm, logits_alone, sft, weights, with_lora
from tiny_models import CHAT, language_model, sentences

# It ends a turn with another token than the model's own template does.
OTHER_CHAT = CHAT.replace("<end>", "[SEP]")
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "w7 w8"}], "number": number}
    for number, text in enumerate(sentences(12, high=6))
]


def run(pipeline, folder):
    pipeline.run(folder, workers=1, progress=False, summary=False)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def pipeline(base):
    split = Map(lambda row: {**row, "_split": "train" if row["number"] % 4 else "validation"})
    return Pipeline(CONVERSATIONS, [split, Tokenize(str(base), chat_template=OTHER_CHAT)])


@pytest.fixture(scope="module")
def curated(pipeline, tmp_path_factory):
    return run(pipeline, tmp_path_factory.mktemp("data") / "out")


def test_every_kind_of_data_trains_alike(base, pipeline, curated):
    import datasets
    import pyarrow.parquet as pq

    tables = {name: pq.read_table(curated / "data" / name) for name in ("train", "validation")}
    dataset = datasets.DatasetDict({name: datasets.Dataset(table) for name, table in tables.items()})
    runs = [sft(load_model(base), batch_size=4).train(data) for data in (curated, pipeline, dataset, Loader(curated))]
    for each in runs:
        assert each.step == 3 and len(each.evaluations) == 2 and each.evaluations == runs[0].evaluations
        assert_identical(weights(each.model), weights(runs[0].model))
    assert not sft(load_model(base)).train(curated, eval_data=False).evaluations


def test_packs_give_the_loss_of_their_rows(base, tmp_path):
    stages = [Tokenize(str(base)), SequencePacker(max_length=40)]
    rows, packs = (run(Pipeline(CONVERSATIONS, stages[:count]), tmp_path / str(count)) for count in (1, 2))
    trainer = sft(load_model(base))
    assert trainer.evaluate(packs) == pytest.approx(trainer.evaluate(rows))


@pytest.fixture(scope="module")
def permuted(base, tmp_path_factory):
    """The same model and words, two of which have changed places."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("permuted") / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["w7"], vocabulary["w8"] = vocabulary["w8"], vocabulary["w7"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_another_map_from_tokens_to_ids_is_refused(base, permuted, curated):
    plain = transformers.AutoModelForCausalLM.from_pretrained(permuted)
    for attempt in (
        lambda: sft(load_model(permuted)).train(curated),
        lambda: sft(with_lora(plain)).train(Loader(curated)),
        lambda: sft(load_model(permuted)).evaluate(curated),
        lambda: sft(load_model(permuted)).train([{"input_ids": [1, 2]}], eval_data=curated),
        lambda: sft(load_model(base), tokenizer=load_model(permuted).tokenizer).train(curated),
    ):
        with pytest.raises(InputError, match="tokenised with another vocabulary"):
            attempt()
    assert sft(load_model(permuted), tokenizer=load_model(base).tokenizer).train(curated).step == 2


def test_a_token_added_later_changes_no_id(base, curated):
    model = load_model(base)
    assert model.tokenizer.add_special_tokens({"pad_token": "<filler>"}) == 1
    assert sft(model).train(curated).step == 2


def test_a_model_from_a_config_trains_whenever_the_ids_fit(permuted, curated):
    borrowed = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(permuted))
    assert [sft(model).train(curated).step for model in (borrowed, llm(vocab_size=300))] == [2, 2]
    with pytest.raises(InputError, match="outside the model's vocabulary of 64"):
        sft(llm()).train(curated)


@pytest.mark.parametrize("way", ["full", "merged", "merged later"])
def test_the_export_chats_in_plain_transformers_as_its_data_did(base, curated, way, tmp_path):
    model = load_model(base) if way == "full" else with_lora(load_model(base), r=8, lora_alpha=16)
    sft(model, max_steps=20, batch_size=9, learning_rate=0.03).train(curated, eval_data=False)
    tuned = logits_alone(model, [5, 9, 6])
    if way == "merged later":
        model.save_adapters(tmp_path / "adapter")
        model = load_model(tmp_path / "adapter")
    save_model(model if way == "full" else model.merge_and_unload(), tmp_path / "export")

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(logits_alone(loaded, [5, 9, 6]), tuned, atol=1e-3, rtol=0)
    assert tokenizer.chat_template == OTHER_CHAT
    request = CONVERSATIONS[1]["messages"][:1]
    prompt = tokenizer.apply_chat_template(request, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    reply = loaded.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.convert_ids_to_tokens(reply.tolist()) == ["w7", "w8", "[SEP]"]


def test_a_folder_that_lacks_weights_is_refused(base, tmp_path):
    path = shutil.copytree(base, tmp_path / "model") / "model.safetensors"
    kept = {key: tensor.clone() for key, tensor in load_file(path).items() if key != "model.norm.weight"}
    save_file(kept, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 1 of the model's weights, such as model\.norm\.weight"):
        load_model(path.parent)
    path.write_bytes(path.read_bytes()[:-100])
    for folder in (path.parent, tmp_path):
        with pytest.raises(InputError, match="could not be loaded"):
            load_model(folder)
