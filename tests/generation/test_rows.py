"""What goes to the teacher, and what comes out."""

import json
import random
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tiny_models
from chat_server import completion
from curate import CurateError, Endpoint, Generate, InstructionDataFormatter, Pipeline, Tokenize, sample
from curate.io import shards
from curate_train import ModelRewardFunction
from curate_train.cli import main
from jobs import write_jsonl

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"b": 1, "a": 2}}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def generated(server, rows, *after, **settings):
    stages = [Generate(Endpoint(server.url, "teacher"), **settings), *after]
    kept, dropped = Pipeline(rows, stages).collect(with_dropped=True)
    return kept, {row["_line"]: row["reason"] for row in dropped.to_pylist()}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"text": "Hi"}, [user("Hi")]),
        ({"prompt": "Hi"}, [user("Hi")]),
        ({"messages": [user("Hi")]}, [user("Hi")]),
        ({"messages": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Old"}]}, [user("Hi")]),
        (
            {"messages": [user("A"), assistant("B"), user("C"), assistant("Old")]},
            [user("A"), assistant("B"), user("C")],
        ),
        ({"prompt": [user("Hi")], "chosen": [assistant("A")], "rejected": [assistant("B")]}, [user("Hi")]),
        ({"prompt": [user("Hi")], "completion": [assistant("A")], "label": False, "prompt_ids": [1]}, [user("Hi")]),
    ],
)
def test_every_kind_of_row_becomes_a_conversation(server, row, prompt):
    server.respond = lambda ask: completion("New")
    rows, _ = generated(server, [{**row, "id": 7}], max_new_tokens=9, temperature=0.5, top_p=0.9)
    marks = {"reply_truncated": False, "generated_by": "teacher"}
    assert rows == [{"messages": [*prompt, assistant("New")], **marks, "id": 7}]
    [ask] = server.asks
    sent = {"model": "teacher", "messages": prompt, "max_tokens": 9, "temperature": 0.5, "top_p": 0.9}
    assert ask.body == {**sent, "seed": ask.body["seed"]} and "Authorization" not in ask.headers


def test_a_text_stays_unless_it_is_the_prompt_or_renders_the_old_reply(server):
    [row], _ = generated(server, [{"ask": "Sum up", "text": "A page", "system": "Be brief"}], column="ask")
    assert row["text"] == "A page" and row["messages"][:2] == [
        {"role": "system", "content": "Be brief"},
        user("Sum up"),
    ]
    stages = [InstructionDataFormatter("chatml"), Generate(Endpoint(server.url, "teacher"))]
    assert "Old" not in str(Pipeline([{"prompt": "Hi", "completion": "Old"}], stages).collect())


def test_tools_go_out_and_calls_come_back(server):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    server.respond = lambda ask: completion({"content": None, "tool_calls": [call]}, finish="tool_calls")
    [row], _ = generated(server, [{"messages": [user("Add")], "tools": TOOLS}])
    assert json.dumps(server.asks[0].body["tools"]) == json.dumps(TOOLS) and row["tools"] == TOOLS
    assert row["messages"][-1] == {**assistant(""), "tool_calls": [call]}


def test_rows_with_nothing_to_ask_cost_nothing(server):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    dialogues = [None, [], [assistant("Hi")], [picture], [user(" ")], [{"role": "chef", "content": "Hi"}]]
    rows, dropped = generated(server, [{"messages": each} for each in dialogues])
    assert list(dropped.values()) == [*["no_prompt"] * 3, "unsupported_content", "empty_message", "unknown_role"]
    assert not rows and not server.asks


def test_cut_off_replies_are_marked_and_unusable_ones_dropped(server):
    answers = {
        "whole": completion("Yes."),
        "cut": completion("Ye", finish="length"),
        "cut, unsaid": completion("Ye", finish=None),
        "blank": completion(" \n"),
        "only thought": completion({"content": None, "reasoning_content": "Hm"}, finish="length"),
        "filtered": completion("Ye", finish="content_filter"),
        "declined": completion({"content": None, "refusal": "No."}),
        "half a pair": completion("\ud83d"),
        "bad call": completion({"tool_calls": [{"function": {"name": "add", "arguments": '{"a'}}]}),
    }
    server.respond = lambda ask: answers[ask.text]
    rows, dropped = generated(server, list(answers), max_new_tokens=3)
    assert [row["reply_truncated"] for row in rows] == [False, True, True]
    reasons = ["empty_reply", "empty_reply", "content_filter", "refused", "malformed_reply", "malformed_reply"]
    assert [dropped[line] for line in range(4, 10)] == reasons
    rows, dropped = generated(server, list(answers), max_new_tokens=3, on_truncation="drop")
    assert len(rows) == 1 and dropped[2] == dropped[3] == "truncated" and len(server.asks) == len(answers)


def test_pairs_and_the_best_agree_with_a_plain_reference(server):
    rng = random.Random(0)
    replies = {f"p{number}": rng.choices(["1", "1.0", "2", "5", "nan", "oops", ""], k=3) for number in range(80)}
    server.respond = lambda ask: completion(*replies[ask.text])
    settings = {"n": 3, "scorer": lambda completion, sign: sign * float(completion)}
    rows = [{"prompt": prompt, "sign": rng.choice([1, -1])} for prompt in replies]
    pairs, dropped = generated(server, rows, Tokenize(sample.TOKENIZER), keep="pair", min_margin=2, **settings)
    best, _ = generated(server, rows, keep="best", **settings)
    scores = {r["prompt"]: [r["sign"] * float(t) for t in replies[r["prompt"]] if t[:1].isdigit()] for r in rows}
    wanted = {prompt: (max(each), min(each)) for prompt, each in scores.items() if each and max(each) - min(each) >= 2}
    assert {row["prompt"][0]["content"]: (row["chosen_score"], row["rejected_score"]) for row in pairs} == wanted
    for row in pairs:
        assert float(row["chosen"][0]["content"]) * row["sign"] == row["chosen_score"] and row["chosen_ids"]
        assert float(row["rejected"][0]["content"]) * row["sign"] == row["rejected_score"]
    assert [row["reply_score"] for row in best] == [max(each) for each in scores.values() if each]
    assert {"tie", "small_margin", "scorer_failed", "identical_replies"} <= set(dropped.values())
    assert len(pairs) + len(dropped) == len(server.asks) == 80


def test_the_command_scores_with_a_reward_of_the_trainers(server, tmp_path):
    server.respond = lambda ask: completion("It is 5.", "It is 4.")
    rows = [{"instruction": "Add.", "context": "2 and 2", "response": "Old", "answer": each} for each in ("4", "?")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = f"generate --input {tmp_path}/in.jsonl --out {tmp_path}/out --model teacher --workers 1".split()
    assert "no effect without --url" in CliRunner().invoke(main, [*command, "--retries", "1"]).output
    flags = f"--url {server.url} --n 2 --keep pair --reward.answer answer --tokenizer {sample.TOKENIZER}".split()
    result = CliRunner().invoke(main, command + flags)
    assert result.exit_code == 0 and "scorer_failed" in result.output, result.output
    [row] = pq.read_table(tmp_path / "out/data/train").to_pylist()
    assert (row["prompt"], row["chosen"]) == ([user("Add.\n\n2 and 2")], [assistant("It is 4.")]) and row["chosen_ids"]


def test_a_server_needs_no_torch(server):
    script = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import curate\n"
    script += f"print(curate.Generate(curate.Endpoint({server.url!r}, 'teacher'))(['Hi']))"
    assert "Re Hi" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        ({"keep": "pair", "n": 2}, {"text": "a"}, "needs a scorer"),
        ({"n": 2, "temperature": 0}, {"text": "a"}, "temperature must be above 0"),
        ({"min_margin": 1}, {"text": "a"}, "min_margin"),
        ({"device": "cpu"}, {"text": "a"}, "no effect on an Endpoint"),
        ({"scorer": "judge"}, {"text": "a"}, "scorer must be a plain function"),
        ({"scorer": len}, {"text": "a"}, "by name"),
        ({"scorer": lambda completion, answer: 0}, {"text": "a"}, "scorer needs 'answer'"),
        ({}, {"conversations": "a"}, "InstructionDataFormatter"),
        ({"column": "id"}, {"id": 1}, "holds int64"),
    ],
)
def test_mistakes_are_found_before_anything_is_paid_for(server, settings, row, message):
    with pytest.raises(CurateError, match=message):
        generated(server, [row], **settings)
    assert not server.asks


def test_nothing_of_the_old_reply_is_scored_or_kept(server):
    row = {"prompt": "Hi", "completion": "Old", "completion_ids": [1], "teacher_targets": [1]}
    with pytest.raises(CurateError, match="scorer needs 'completion_ids'"):
        generated(server, [row], scorer=lambda completion_ids: len(completion_ids))
    [new], _ = generated(server, [row], scorer=lambda completion_ids=(): len(completion_ids))
    assert new["reply_score"] == 0 and "teacher_targets" not in new


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Sum up", "context": "A page"}, [user("Sum up\n\nA page")]),
        ({"instruction": "Sum up", "input": "A page"}, [user("Sum up\n\nA page")]),
        ({"instruction": "Hi", "input": "", "output": ""}, [user("Hi")]),
        ({"prompt": "C", "history": [["A", "B"]], "response": None}, [user("A"), assistant("B"), user("C")]),
        ({"question": "2+2?", "answer": "4"}, [user("2+2?")]),
    ],
)
def test_the_command_sends_all_of_a_row_that_has_no_reply_yet(server, tmp_path, row, prompt):
    write_jsonl(tmp_path / "in.jsonl", [row])
    command = f"generate --input {tmp_path}/in.jsonl --out {tmp_path}/out --model teacher --url {server.url}"
    result = CliRunner().invoke(main, command)
    assert [ask.body["messages"] for ask in server.asks] == [prompt], result.output


def test_a_context_that_the_formatter_passes_over_is_not_left_out(server):
    stages = [InstructionDataFormatter(), Generate(Endpoint(server.url, "teacher"))]
    with pytest.raises(CurateError, match="leave 'context' out"):
        Pipeline([{"prompt": "Sum up", "context": "A page"}], stages).collect()
    assert not server.asks


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_command_scores_with_a_reward_model(server, tmp_path, monkeypatch, kind, workers):
    monkeypatch.setattr(shards, "MIN_SHARD_BYTES", 1 << 10)
    folder = tiny_models.classifier(tmp_path / "judge", ["score"], kind)
    if kind == "llama":
        (folder / "chat_template.jinja").write_text(tiny_models.CHAT)
    texts = tiny_models.sentences(3, 2, 6)
    server.respond = lambda ask: completion(*texts)
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"w{n}", "pad": "x" * 400} for n in range(8)])
    command = f"generate --input {tmp_path}/in.jsonl --out {tmp_path}/out --model teacher --workers {workers}"
    result = CliRunner().invoke(main, f"{command} --url {server.url} --n 3 --keep pair --reward.model {folder}")
    assert result.exit_code == 0, result.output
    rows, judge = pq.read_table(tmp_path / "out/data/train").to_pylist(), ModelRewardFunction(folder)
    assert len(rows) == 8
    for row in rows:
        scores = {text: judge(text, prompt=row["prompt"]) for text in texts}
        assert row["chosen"] == [assistant(max(texts, key=scores.get))]
        assert row["rejected_score"] == pytest.approx(min(scores.values()), abs=1e-4)
