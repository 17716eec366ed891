import pytest
import torch
from click.testing import CliRunner
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from curate import InstructionDataFormatter, Pipeline, SequencePacker, StratifiedSplitter, Tokenize, read, sample
from curate_train.cli import main
from curate_train.reporting import plot


@pytest.fixture(scope="session")
def packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    split = StratifiedSplitter(by="category", train=0.8, validation=0.2, test=0.0)
    stages = [InstructionDataFormatter(), split, Tokenize(sample.TOKENIZER), SequencePacker(max_length=512)]
    Pipeline(read(sample.INSTRUCT), stages).run(folder, workers=1)
    return folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("base"), AutoTokenizer.from_pretrained(sample.TOKENIZER)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=512, eos_token_id=None, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. An exception that would be a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, typed=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=typed, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def sft(cli, base, packs, monkeypatch):
    monkeypatch.setattr(plot, "plot_curves", lambda *_: None)  # It takes longer than these runs do.
    usual = ("--batch-size", 1, "--max-steps", 4, "--learning-rate", 0.02, "--precision", "fp32")
    return lambda *flags, code=0: cli("sft", "--model", base, "--data", packs, *usual, *flags, code=code)
