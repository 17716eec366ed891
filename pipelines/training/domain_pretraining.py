"""A domain's documents and general ones, each in a `text` column, to an adapter from continued pretraining.

python pipelines/training/domain_pretraining.py "manuals/*.jsonl" "web/*.jsonl.gz" --out out/domain
"""

from pathlib import Path

from jsonargparse import auto_cli

from curate import Pipeline, SequencePacker, StratifiedSplitter, TextDeduplicator, Tokenize, read
from curate_train import ContinuedPretrainingWorkflow, LoraConfig, PeftModel, SFTConfig, load_model


def main(
    domain: str,
    general: str,
    out: str = "out/domain",
    model: str = "HuggingFaceTB/SmolLM2-135M",
    domain_mix_ratio: float = 0.7,
    max_length: int = 1024,
    max_steps: int | None = None,
) -> None:
    folder = Path(out)
    stages = [
        # Before the split, or a held-out document could have a twin in training.
        TextDeduplicator(threshold=0.7),
        StratifiedSplitter(train=0.95, validation=0.05, test=0),
        Tokenize(model),
        SequencePacker(max_length=max_length),
    ]
    for name, files in (("domain", domain), ("general", general)):
        Pipeline(read(files), stages).run(folder / name)

    settings = SFTConfig(
        num_epochs=1, max_steps=max_steps, max_seq_length=max_length, max_eval_batches=16, checkpoint_dir=folder / "run"
    )
    adapted = PeftModel(load_model(model), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    workflow = ContinuedPretrainingWorkflow(
        adapted,
        domain_iterator=folder / "domain",
        general_iterator=folder / "general",
        domain_mix_ratio=domain_mix_ratio,
        sft_config=settings,
    )
    run = workflow.run()
    adapted.save_adapters(folder / "adapter")
    for name in ("domain", "general"):
        before, after = (run.evaluations[place][f"eval_loss_{name}"] for place in (0, -1))
        print(f"Held-out {name} loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
