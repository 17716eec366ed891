"""`curate-train quantize`: a smaller copy of a trained model, for deployment."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from curate.errors import SettingError


@click.command()
@click.option("--model", required=True, help="A hub name, a model's or an adapter's folder, or the --out of a run.")
@click.option("--format", required=True, type=click.Choice(["fp16", "int8", "int4"]), help="What the weights become.")
@click.option("--out", required=True, metavar="DIR", help="A new or an empty folder. The model goes to DIR/model.")
def quantize(model: str, format: str, out: str) -> None:
    """Make a smaller copy of a model, for deployment. An adapter is merged first."""
    from curate_train import PeftModel, load_model, load_reward_model, quantize_for_deployment, save_model
    from curate_train.cli import output
    from curate_train.cli.train import hide_bars_in_logs

    source, folder = output.model_in(model), Path(out).expanduser()
    hide_bars_in_logs()
    with output.claimed(folder):
        if earlier := output.results(folder):
            raise SettingError(f"{earlier[0]} is the result of an earlier run. Remove it, or choose another --out.")
        load: Any = load_reward_model if _scores(Path(source)) else load_model
        loaded = load(source, dtype=_saved_dtype(str(source)))
        if isinstance(loaded, PeftModel):
            loaded = loaded.merge_and_unload()
        count = sum(weight.numel() for weight in loaded.parameters())
        output.publish(result := folder / output.MODEL, partial(save_model, quantize_for_deployment(loaded, format)))
    size = sum(path.stat().st_size for path in result.glob("*.safetensors"))
    click.echo(
        f"{result} has {count:,} weights in {size / 1e6:,.1f} MB, which is {8 * size / count:.1f} bits for each."
    )


def _saved_dtype(source: str) -> Any:
    """On a CPU with no BF16 the default is FP32, in which all that is not rounded would be exported."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError, LookupError, TypeError):
        if (adapter := Path(source, "adapter_config.json")).is_file():
            source = json.loads(adapter.read_text())["base_model_name_or_path"]
        return AutoConfig.from_pretrained(source, trust_remote_code=False).dtype if source else None
    return None


def _scores(folder: Path) -> bool:
    """Loaded as a language model, a classifier would lose its head. Loading reports what is wrong with a folder."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (folder / "adapter_config.json").is_file():
            return bool(json.loads((folder / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS")
        return "ForSequenceClassification" in json.loads((folder / "config.json").read_text())["architectures"][0]
    return False
