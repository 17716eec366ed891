"""`curate-train demo`: a tiny Llama learns from the sample, with nothing downloaded."""

from pathlib import Path

from torch import nn

from curate import sample
from curate.cli.terminal import show
from curate.errors import InputError
from curate_train.cli import output
from curate_train.cli.small_model import small_llama
from curate_train.cli.train import hide_bars_in_logs, show_summary
from curate_train.data.feed import has_split
from curate_train.models.loading import save_model
from curate_train.models.tokenizer import load_tokenizer
from curate_train.trainers.sft import SFTConfig, SFTTrainingPipeline


def run_demo(data: str, out_name: str) -> None:
    if not Path(data, "manifest.json").expanduser().is_file() or not has_split(data, "validation"):
        raise InputError(f"{data} is not the output of the demo. `curate demo --out DIR` writes that.")
    out = Path(out_name).expanduser()
    # The sample is so small that more epochs would only learn it by heart.
    config = SFTConfig(batch_size=1, num_epochs=6, learning_rate=2e-3, warmup_steps=3, log_dir=out_name)
    hide_bars_in_logs()
    with output.claimed(out):
        if (out / "settings.yaml").exists():
            raise InputError(f"{out} holds a run that is not the demo's. Choose another --out.")
        model = _tiny_llama()
        count = sum(weight.numel() for weight in model.parameters())
        show([f"Training a Llama of {count:,} random weights on {data}."])
        run = SFTTrainingPipeline(model, config).train(data)
        output.publish(out / output.MODEL, lambda folder: save_model(model, folder))
    show_summary(run, out)
    show(["It has seen a few dozen conversations, so expect nonsense."])


def _tiny_llama() -> nn.Module:
    tokenizer = load_tokenizer(str(sample.TOKENIZER))
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = small_llama(len(tokenizer), width=128, layers=2, seed=0, **ends)
    model.tokenizer = tokenizer
    return model
