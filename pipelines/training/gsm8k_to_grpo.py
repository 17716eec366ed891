"""Maths problems, with the columns `question` and `answer`, to an adapter tuned with GRPO.

python pipelines/training/gsm8k_to_grpo.py gsm8k_train.jsonl gsm8k_test.jsonl --out out/grpo
"""

from pathlib import Path

from jsonargparse import auto_cli

from curate import InstructionDataFormatter, NGramDecontaminator, Pipeline, StratifiedSplitter, Tokenize, read
from curate_train import GRPOConfig, GRPOTrainer, LoraConfig, PeftModel, RuleBasedRewardFunction, load_model

SYSTEM = "Solve the problem step by step. End with '#### ' and the number."


def main(
    problems: str,
    benchmark: str,
    out: str = "out/grpo",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_new_tokens: int = 256,
    max_steps: int | None = None,
) -> None:
    folder = Path(out)
    stages = [
        InstructionDataFormatter(system_prompt=SYSTEM, columns={"prompt": "question"}),
        NGramDecontaminator({"benchmark": read(benchmark)}),
        StratifiedSplitter(train=0.99, validation=0.01, test=0),
        Tokenize(model, max_length=384),
    ]
    Pipeline(read(problems), stages).run(folder / "data")

    policy = PeftModel(load_model(model), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    # A small model is seldom right at first. The part for the format gives it something to climb until then.
    reward = RuleBasedRewardFunction().require_answer("answer").require_pattern(r"####\s*-?\d", weight=0.2)
    config = GRPOConfig(
        batch_size=4,
        learning_rate=1e-4,
        max_new_tokens=max_new_tokens,
        max_steps=max_steps,
        save_every_n_steps=20,
        checkpoint_dir=folder / "run",
    )
    run = GRPOTrainer(policy, config, reward=reward).train(folder / "data")
    policy.save_adapters(folder / "adapter")
    before, after = (run.evaluations[place]["eval_reward/answer"] for place in (0, -1))
    print(f"Held-out answers that are right: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
