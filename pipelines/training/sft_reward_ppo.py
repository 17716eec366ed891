"""The three steps of RLHF: fine-tune on conversations, learn a reward from pairs, and raise it with PPO.

    python pipelines/training/sft_reward_ppo.py "chats/*.jsonl" "pairs/*.jsonl" --out out/rlhf

Each step has its checkpoints, so the same command continues where a kill left it.
"""

from pathlib import Path

from jsonargparse import auto_cli

from curate import InstructionDataFormatter, Pipeline, SequencePacker, StratifiedSplitter, Tokenize, read
from curate_train import (
    LoraConfig,
    ModelRewardFunction,
    PeftModel,
    PPOConfig,
    PPOTrainer,
    RewardModelConfig,
    RewardModelTrainer,
    SFTConfig,
    SFTTrainingPipeline,
    load_model,
)

LORA = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def main(
    conversations: str,
    pairs: str,
    out: str = "out/rlhf",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_length: int = 1024,
    max_new_tokens: int = 128,
    max_steps: int | None = None,
) -> None:
    folder, formatter = Path(out), InstructionDataFormatter()
    split = StratifiedSplitter(train=0.9, validation=0.1, test=0)
    by_prompt = StratifiedSplitter(train=0.9, validation=0.1, test=0, group_by="prompt")
    packing = [Tokenize(model, max_length=max_length), SequencePacker(max_length=max_length)]
    Pipeline(read(conversations), [formatter, split, *packing]).run(folder / "conversations")
    room = Tokenize(model, max_length=max_length - max_new_tokens)
    Pipeline(read(pairs), [formatter, by_prompt, room]).run(folder / "pairs")

    policy = PeftModel(load_model(model), LORA)
    tuning = SFTConfig(batch_size=1, num_epochs=1, max_steps=max_steps, checkpoint_dir=folder / "sft")
    SFTTrainingPipeline(policy, tuning).train(folder / "conversations")

    judge = PeftModel(load_model(model), LORA)
    judging = RewardModelConfig(center_rewards_coeff=0.01, max_steps=max_steps, checkpoint_dir=folder / "reward")
    ranked = RewardModelTrainer(judge, judging).train(folder / "pairs")
    judge.save_adapters(folder / "reward-adapter")

    # PPO reads only the pairs' prompts. Its reference is the policy as it is now, with the tuned adapter.
    config = PPOConfig(max_new_tokens=max_new_tokens, max_steps=max_steps, checkpoint_dir=folder / "ppo")
    run = PPOTrainer(policy, config, reward=ModelRewardFunction(judge)).train(folder / "pairs")
    policy.save_adapters(folder / "adapter")
    before, after = (run.evaluations[place]["eval_reward"] for place in (0, -1))
    print(f"The reward model's held-out accuracy: {ranked.evaluations[-1]['eval_accuracy']:.3f}")
    print(f"Held-out reward: {before:.3f} before PPO, {after:.3f} after")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
