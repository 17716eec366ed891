"""Raw preference pairs to an adapter tuned with DPO.

python pipelines/training/pairs_to_dpo.py "raw/*.jsonl" --out out/dpo
"""

from pathlib import Path

from jsonargparse import auto_cli

from curate import InstructionDataFormatter, Pipeline, StratifiedSplitter, TextDeduplicator, Tokenize, read
from curate_train import DPOConfig, DPOTrainer, LoraConfig, PeftModel, load_model


def main(
    pairs: str,
    out: str = "out/dpo",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_length: int = 1024,
    max_steps: int | None = None,
) -> None:
    folder = Path(out)
    stages = [
        InstructionDataFormatter(),
        TextDeduplicator(threshold=0.85),
        # Pairs that share a prompt stay together, or validation would hold prompts seen in training.
        StratifiedSplitter(train=0.9, validation=0.1, test=0, group_by="prompt"),
        Tokenize(model, max_length=max_length),
    ]
    Pipeline(read(pairs), stages).run(folder / "data")

    policy = PeftModel(load_model(model), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    config = DPOConfig(
        learning_rate=1e-4, max_steps=max_steps, max_seq_length=max_length, checkpoint_dir=folder / "run"
    )
    run = DPOTrainer(policy, config).train(folder / "data")
    policy.save_adapters(folder / "adapter")
    print(f"Held-out accuracy: {run.evaluations[-1]['eval_accuracy']:.3f}")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
