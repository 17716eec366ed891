"""What made the fixtures in stored/, which stand for the folders that users hold.

`python tests/stored_formats.py` writes those that are missing, and notes in expected.json what each gives. It never
writes one again. For a new format, or a new version of one, add an entry under a new name.
"""

import json
import shutil
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch

import curate_train as ct
import tiny_alignment
import tiny_steering
from curate import Pipeline, Tokenize
from tiny_llms import StopAt, counting, disturbed, llm

STORED = Path(__file__).with_name("stored")
IDS = torch.tensor([[5, 9, 14, 20, 11, 7]])
QUIET = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "lr_schedule": "constant"}
CHATS = tiny_steering.conversations(4)
ADAPTERS = {
    "lora": ct.LoraConfig(r=2, rank_pattern={"v_proj": 3}, use_rslora=True, modules_to_save=["norm"]),
    "qlora": ct.QLoraConfig(r=2),
    "dora": ct.DoraConfig(r=2, magnitude_lr=0.1),
    "adalora": ct.AdaLoraConfig(total_steps=3, init_r=3, target_r=1, delta_t=1),
    "dylora": ct.DyLoraConfig(min_r=2, max_r=3),
    "loha": ct.LohaConfig(r=2),
    "lokr": ct.LokrConfig(r=1),
    "vera": ct.VeraConfig(projection_rank=3),
    "ia3": ct.IA3Config(),
}
FORMATS = ("jsonl", "jsonl.gz", "jsonl.zst", "nemo-sft", "nemo-chat", "megatron")


def base(**settings):
    """This and all below are relative to the folder of the fixtures."""
    return ct.load_model("base", dtype="float32", **settings)


def adapted(config=None):
    return ct.PeftModel(base(), config or ct.LoraConfig(r=2))


@torch.no_grad()
def outputs(model):
    """A few logits of the last token, or a classifier's scores."""
    logits = model.eval()(input_ids=IDS).logits
    return [round(value, 5) for value in logits.reshape(-1, logits.shape[-1])[-1, :6].tolist()]


def _base(name):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = llm(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model.tokenizer = tiny_steering.tokenizer()
    return _save(model, name)


def _save(model, name, with_tokenizer=True):
    if isinstance(model, ct.PeftModel):
        model.save_adapters(name)
        path = Path(name, "adapter_config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "base"}, indent=2))
    else:
        ct.save_model(model, name)
    for path in () if with_tokenizer else (*Path(name).glob("tokenizer*"), Path(name, "chat_template.jinja")):
        path.unlink()
    return outputs(model)


def _reward(model):
    ct.RewardModelTrainer(model, ct.RewardModelConfig(**QUIET, max_steps=2)).train(tiny_alignment.pairs(8))
    return model


def _predictor(model):
    tiny_steering.predictor_trainer(model, max_steps=2).train(Tokenize("base")(CHATS))
    return model


def _with_new_head():
    model = _reward(base())
    ct.TransferLearning(model).replace_head("score", ["no", "maybe", "yes"])
    return model


def _sft(config, **settings):
    return lambda **shared: (ct.SFTTrainingPipeline, adapted(config), ct.SFTConfig(**shared, **settings), counting(12))


def _online(name, **settings):
    """The checkpoint lies within the first round, so the rest of the run draws nothing."""
    reward = ct.RuleBasedRewardFunction().penalize_length(3)
    trainer = partial(getattr(ct, f"{name}Trainer"), reward=reward, rollouts=tiny_alignment.Scripted())
    config = partial(getattr(ct, f"{name}Config"), max_new_tokens=5, **settings)
    return lambda **shared: (trainer, adapted(), config(**shared), tiny_alignment.prompts(4))


def _transfer(**shared):
    model = ct.load_reward_model("new_head", dtype=torch.float32)
    model.config.pad_token_id = 0
    ct.TransferLearning(model).set_feature_extractor("model.layers.0")
    rows = [{"input_ids": row["input_ids"], "label": number % 3} for number, row in enumerate(counting(12))]
    return ct.TransferLearning, model, ct.FineTuneConfiguration(**shared), rows


# Each has state that no other has.
RUNS = {
    "adalora_adam8bit": _sft(ADAPTERS["adalora"], optimizer="adam8bit"),
    "prefix_encoder": _sft(ct.PrefixTuningConfig(num_virtual_tokens=2, encoder_hidden_size=2)),
    "whole_module": _sft(ADAPTERS["lora"]),
    "dpo": lambda **shared: (ct.DPOTrainer, adapted(), ct.DPOConfig(**shared), tiny_alignment.pairs(4)),
    "grpo": _online("GRPO", group_size=4, num_iterations=3),
    "ppo": _online("PPO", ppo_epochs=3),
    "transfer": _transfer,
}


def run(name, folder=None, callbacks=()):
    trainer, model, config, rows = RUNS[name](**QUIET, batch_size=4, max_steps=3, checkpoint_dir=folder)
    return trainer(model, config, callbacks=callbacks).train(rows)


def figures(finished):
    return [round(record[name], 5) for record in finished.history for name in ("loss", "grad_norm")]


def _checkpoint(name):
    run(Path(name).name, name, [StopAt(1)])
    for unneeded in ("curves.png", ".lock"):
        Path(name, unneeded).unlink()
    return figures(run(Path(name).name))


def _export(name):
    Pipeline(CHATS, [Tokenize("base")]).run(name, format=Path(name).name, workers=1, progress=False, summary=False)
    shutil.rmtree(Path(name, ".work"))
    Path(name, "report.html").unlink()


def _command(name):
    from curate_train.cli import main

    flags = "--model base --data outputs/parquet --method full --dtype fp32 --precision fp32 --device cpu --max-steps 1"
    main(["sft", *flags.split(), "--out", name], standalone_mode=False)
    for unneeded in ("curves.png", "checkpoints/.lock"):
        Path(name, unneeded).unlink()


def _saving(make, with_tokenizer=False):
    return lambda name: _save(make(), name, with_tokenizer)


MAKERS = {
    "base": _base,
    **{f"adapters/{name}": _saving(lambda c=config: disturbed(adapted(c))) for name, config in ADAPTERS.items()},
    "nf4": _saving(lambda: base(quantize="nf4")),
    "int8": _saving(lambda: ct.quantize_for_deployment(base(), "int8")),
    "fp16": _saving(lambda: ct.quantize_for_deployment(base(), "fp16")),
    "reward_model": _saving(lambda: _reward(base())),
    "reward_adapter": _saving(lambda: _reward(adapted())),
    "predictor_model": _saving(lambda: _predictor(base())),
    "predictor_adapter": _saving(lambda: _predictor(adapted()), with_tokenizer=True),
    "new_head": _saving(_with_new_head),
    **{f"checkpoints/{name}": _checkpoint for name in RUNS},
    **{f"outputs/{name}": _export for name in ("parquet", *FORMATS)},
    "command": _command,
}

if __name__ == "__main__":
    with chdir(STORED):
        notes = Path("expected.json")
        expected = json.loads(notes.read_text()) if notes.exists() else {}
        for name in (name for name in MAKERS if not Path(name).exists()):
            print(name, file=sys.stderr)
            if (found := MAKERS[name](name)) is not None:
                expected[name] = found
                lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
                notes.write_text("{\n" + ",\n".join(lines) + "\n}\n")
