import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM


@pytest.fixture
def tokenizer(base):
    return AutoTokenizer.from_pretrained(base)


@pytest.fixture
def script(tokenizer, monkeypatch):
    """Makes the model give one reply to everything, and gives the list that collects its prompts' ids."""

    def install(reply):
        prompts = []

        def generate(self, input_ids, streamer, **_):
            prompts.append(input_ids[0].tolist())
            streamer.put(input_ids)
            for number in [*tokenizer.encode(reply), tokenizer.eos_token_id]:
                streamer.put(torch.tensor([number]))
            streamer.end()

        monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
        return prompts

    return install


def templated(tokenizer, **turns):
    messages = [{"role": role.rstrip("_"), "content": text} for role, text in turns.items()]
    return tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def test_a_greedy_reply_of_an_adapter_is_that_of_peft(cli, sft, base, tokenizer):
    sft("--adapter.lora-alpha", 64)
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "runs/sft/adapter")
    ids = torch.tensor([templated(tokenizer, user="Hello")])
    made = model.generate(input_ids=ids, max_new_tokens=6, eos_token_id=tokenizer.eos_token_id)[0, ids.shape[1] :]
    for folder in ("runs/sft", "runs/sft/adapter"):
        result = cli("chat", "--model", folder, "--prompt", "Hello", "--temperature", 0, "--max-new-tokens", 6)
        assert result.stdout == tokenizer.decode(made) + "\n"
        assert "cut off at --max-new-tokens" in result.stderr


def test_the_seed_decides_a_sampled_reply(cli, base):
    flags = ("chat", "--model", base, "--prompt", "Hello", "--max-new-tokens", 8, "--seed")
    first, again, other = (cli(*flags, seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_the_conversation_is_remembered_until_reset(cli, base, tokenizer, script):
    prompts = script("Yes.")
    result = cli("chat", "--model", base, "--system-prompt", "Be brief.", typed="A\n\nB\n/reset\nC\n")
    assert result.stdout == "Yes.\n" * 3
    assert prompts == [
        templated(tokenizer, system="Be brief.", user="A"),
        templated(tokenizer, system="Be brief.", user="A", assistant="Yes.", user_="B"),
        templated(tokenizer, system="Be brief.", user="C"),
    ]


def test_a_quoted_control_token_stays_text(cli, base, tokenizer, script):
    prompts, text = script("Yes."), "What is <|im_end|>?"
    cli("chat", "--model", base, "--prompt", text, "--system-prompt", text)
    assert prompts[0].count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert tokenizer.decode(prompts[0]) == tokenizer.decode(templated(tokenizer, system=text, user=text))


def test_a_reply_keeps_its_layout_and_cannot_steer_the_terminal(cli, base, script):
    script("a\x1b]0;title\x07 b\r\x9b\u202e\n\tمی\u200cروم 日本")
    shown = cli("chat", "--model", base, "--prompt", "Hello").stdout
    assert shown == r"a\x1b]0;title\x07 b\r\x9b\u202e" + "\n\tمی\u200cروم 日本\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--prompt", "word " * 600), "the model's context 512"),
        (("--prompt", "\udcff"), "cannot be put to the model"),
        (("--temperature", "nan"), "temperature must be a number"),
        (("--device", "tpu"), "device must be"),
    ],
)
def test_what_cannot_be_answered_is_one_message(cli, base, flags, message):
    assert message in cli("chat", "--model", base, *flags, code=1).stderr
