import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curate import CurateError, InstructionDataFormatter, Ledger
from curate.chat import columnar
from curate.schema import JSON, RENDERED
from curate.values import concat, to_batch, to_rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def system(text):
    return {"role": "system", "content": text}


def said(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def batch_of(rows):
    return to_batch([{**row, "_source": "rows", "_line": line} for line, row in enumerate(rows, 1)])


def filled(batch):
    return [{k: v for k, v in row.items() if v is not None and not k.startswith("_")} for row in to_rows(batch)]


def run(*rows, **settings):
    ledger = Ledger("test")
    return filled(InstructionDataFormatter(**settings).process(batch_of(rows), ledger)), ledger


Q, A, B = user("Q"), assistant("A"), assistant("B")
CHAT, PAIR = {"messages": [Q, A]}, {"prompt": [Q], "chosen": [A], "rejected": [B]}
BAD, INSTRUCTED_PAIR = {"prompt": [Q], "completion": [A], "label": False}, PAIR | {"prompt": [system("S"), Q]}
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": '{"z": 1, "a": "é"}'}}
TOOL = {"name": "f", "parameters": {"z": {"type": "integer"}}}
USES_TOOL = {
    "messages": [Q, assistant("", tool_calls=[CALL]), {"role": "tool", "content": "R", "tool_call_id": "call00001"}, A],
    "tools": [{"type": "function", "function": TOOL}],
}
ARGUMENTS = {"name": "f", "arguments": {"z": 1, "a": "é"}}
PARTS = [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": "cat.png"}}]
HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: More\n\nAssistant: "

SHAPES = [
    ({"instruction": "Q", "input": "", "output": "A"}, CHAT),
    ({"instruction": "Q", "input": "I", "output": "A"}, {"messages": [user("Q\n\nI"), A]}),
    (
        {"instruction": "Q", "context": "C", "response": "A", "category": "qa"},
        {"messages": [user("Q\n\nC"), A], "category": "qa"},
    ),
    ({"instruction": "Q", "output": "A", "history": [["H", "B"]]}, {"messages": [user("H"), B, Q, A]}),
    ({"instruction": "Q", "instances": [{"input": "", "output": "A"}]}, CHAT),
    ({"prompt": "Q", "completion": "A"}, CHAT),
    ({"prompt": "Q", "completion": 42}, {"messages": [Q, assistant("42")]}),
    ({"prompt": [Q], "completion": [A]}, CHAT),
    ({"input": "Q", "output": "A", "system": "S"}, {"messages": [system("S"), Q, A]}),
    ({"conversations": said(("User", "Q"), ("Assistant", "A")), "system": "", "mask": "User"}, CHAT | {"mask": "User"}),
    ({"conversations": said(("human", "Q"), ("gpt", "A"))}, CHAT),
    ({"messages": json.dumps([Q, A]), "input": "mine"}, CHAT | {"input": "mine"}),
    ({"messages": [Q, A], "label": "maths"}, CHAT | {"label": "maths"}),
    ({"messages": [{"role": "developer", "content": "S"}, Q, A]}, {"messages": [system("S"), Q, A]}),
    ({"messages": [user(PARTS), A]}, {"messages": [user("See <image>"), A], "images": ["cat.png"]}),
    ({"messages": [Q, assistant("A", thinking="T")]}, {"messages": [Q, assistant("A", reasoning_content="T")]}),
    (
        {
            "conversations": said(
                ("human", "Q"),
                ("function_call", json.dumps(ARGUMENTS)),
                ("observation", "R"),
                ("gpt", "A"),
            ),
            "tools": json.dumps([TOOL]),
        },
        USES_TOOL,
    ),
    (
        {
            "messages": [Q, assistant(None, function_call=ARGUMENTS), {"role": "function", "content": "R"}, A],
            "functions": [TOOL],
        },
        USES_TOOL,
    ),
    ({"transcript": HH + "B"}, {"messages": [Q, A, user("More"), B]}),
    ({"chosen": HH + "A", "rejected": HH + "B"}, PAIR | {"prompt": [Q, A, user("More")]}),
    ({"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "A", "rejected": "B"}, PAIR),
    ({"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"}, PAIR),
    ({"prompt": "Q", "chosen_response": "A", "rejected_response": "B"}, PAIR),
    ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, PAIR),
    ({"conversations": said(("human", "Q")), "chosen": said(("gpt", "A"))[0], "rejected": said(("gpt", "B"))[0]}, PAIR),
    ({"messages": [Q, A], "label": False}, {"prompt": [Q], "completion": [A], "label": False}),
    ({"prompt": "Q", "completion": "A", "label": "true"}, {"prompt": [Q], "completion": [A], "label": True}),
    *[({**CHAT, name: no}, BAD) for name in ("label", "kto_tag") for no in (0, 0.0, "false", " False", "0")],
    ({"instruction": "Q", "output": "A", "kto_tag": 0}, BAD),
    ({"messages": [Q], "completion": "A", "label": 0}, BAD),
    ({"messages": [Q], "completion": "A"}, CHAT),
    ({"messages": [Q], "response": "A"}, CHAT),
    ({"messages": [Q, A], "completion": "A"}, CHAT),
    ({"messages": [Q, A], "output": "mine"}, CHAT | {"output": "mine"}),
    ({"instruction": "Q", "input": "", "context": "C", "output": "A"}, {"messages": [user("Q\n\nC"), A]}),
    ({"instruction": "Q", "input": "I", "context": "C", "output": "A"}, {"messages": [user("Q\n\nI\n\nC"), A]}),
    ({"instruction": "Q", "context": ["C", "D"], "output": ["A"]}, {"messages": [user("Q\n\nC\n\nD"), A]}),
    ({"instruction": "", "prompt": "Q", "output": "", "response": "A"}, CHAT),
    ({"instruction": "Human: hi", "output": HH + "B"}, {"messages": [user("Human: hi"), assistant(HH + "B")]}),
    ({"prompt": "Human: hi", "completion": "Human: yo"}, {"messages": [user("Human: hi"), assistant("Human: yo")]}),
    ({"prompt": "Q", "chosen": "Human: a", "rejected": "B"}, PAIR | {"chosen": [assistant("Human: a")]}),
    ({"instruction": "Q", "output": json.dumps([Q])}, {"messages": [Q, assistant(json.dumps([Q]))]}),
    ({"prompt": "Q", "completion": '[{"role": "admin"}]'}, {"messages": [Q, assistant('[{"role": "admin"}]')]}),
    ({"prompt": json.dumps([Q]), "completion": json.dumps([A])}, CHAT),
    ({"prompt": "Q", "chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])}, PAIR),
    ({"prompt": [system("S"), Q], "chosen": [Q, A], "rejected": [Q, B]}, INSTRUCTED_PAIR),
    ({"messages": [system("S"), Q, A], "chosen": [Q, A], "rejected": [Q, B]}, INSTRUCTED_PAIR),
    ({"system": "S", "chosen": [Q, A], "rejected": [Q, B]}, INSTRUCTED_PAIR),
    ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, INSTRUCTED_PAIR),
    ({"system_prompt": "S", "question": "Q", "response": "A"}, {"messages": [system("S"), Q, A]}),
    ({"messages": [system(""), Q, A], "system": "S"}, {"messages": [system("S"), Q, A]}),
]
# These are told from rows with a null reply by the columns around them.
PROMPTS = [
    ({"prompt": "Q", "answer": "4"}, {"prompt": [Q], "answer": "4"}),
    ({"prompt": "\n\nHuman: Q\n\nAssistant:"}, {"prompt": [Q]}),
]
UNUSABLE = [
    ({"question": "Q"}, "unrecognised"),
    ({"instruction": "Q", "output": " \u2003"}, "empty_message"),
    ({"messages": [Q, {"role": "narrator", "content": "N"}]}, "unknown_role"),
    ({"messages": [Q]}, "no_reply"),
    ({"messages": []}, "no_reply"),
    ({"messages": [Q, Q, A]}, "role_order"),
    ({"messages": [A, Q, A]}, "role_order"),
    ({"messages": [Q, A, {"role": "tool", "content": "R"}]}, "role_order"),
    ({"messages": [Q, None]}, "malformed"),
    ({"messages": "[{"}, "malformed"),
    ({"messages": json.dumps([Q, assistant("\ud800")])}, "malformed"),
    ({"messages": [Q, assistant("", function_call={"name": "f", "arguments": "{oops"})]}, "malformed"),
    ({"messages": [user([{"type": "input_audio"}]), A]}, "unsupported_content"),
    ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical_replies"),
    ({"chosen": "A", "rejected": "B"}, "no_prompt"),
    ({"prompt": "Q", "completion": None}, "no_reply"),
    ({"prompt": "Q", "response": None}, "no_reply"),
    ({"prompt": "Q", "chosen": "A", "rejected": None}, "no_reply"),
    ({"prompt": "Q", "rejected": "B"}, "no_reply"),
    ({"instruction": "Q", "output": ["one", "two"]}, "unsupported_content"),
    ({"messages": [Q, A], "completion": "B"}, "role_order"),
    ({"prompt": "Q", "chosen": repr([Q, A]), "rejected": repr([Q, B])}, "malformed"),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES + PROMPTS)
def test_shapes(row, expected):
    assert run(row)[0] == [expected]
    assert run(expected)[0] == [expected]


@pytest.mark.parametrize(("row", "reason"), UNUSABLE)
def test_unusable_rows_are_dropped_with_their_line(row, reason):
    rows, ledger = run(CHAT, row)
    (record,) = ledger.records[0].to_pylist()
    assert rows == [CHAT]
    assert (record["_line"], record["reason"]) == (2, reason)
    assert json.loads(record["detail"])["problem"]


@given(st.lists(st.sampled_from([row for row, _ in SHAPES + UNUSABLE]), min_size=1, max_size=6))
def test_a_row_comes_out_the_same_in_any_company(rows):
    if any("instruction" in row or "question" in row for row in rows):  # Beside these, it is a prompt for RL.
        rows = [row for row in rows if row != {"prompt": "Q", "response": None}]
    if any("label" in row or "kto_tag" in row for row in rows):  # Beside these, no label is a null label.
        rows = [row if "kto_tag" in row else {"label": "maths", **row} for row in rows]
    batch, stage = batch_of(rows), InstructionDataFormatter("chatml")
    together = stage.process(batch, Ledger(""))
    apart = concat([stage.process(batch[row : row + 1], Ledger("")) for row in range(len(rows))])
    assert filled(together) == filled(apart) == [out for row in rows for out in run(row, chat_template="chatml")[0]]
    assert not len(together) or set(together.schema.names) == set(apart.schema.names)


texts = st.sampled_from([None, "", " ", "\x1c\u3000", "Q", " é\n", "\n\nHuman: Q", HH, json.dumps([A])])
message = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant", "gpt"]), "content": texts})
messages = st.lists(st.sampled_from([Q, A]) | message, max_size=4) | st.sampled_from([[Q, A], [system("S"), Q, A, Q]])
flat = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(["instruction", "prompt", "question", "input", "context", "output", "completion"], texts)
)
alpaca = st.fixed_dictionaries(dict.fromkeys(["instruction", "input", "output"], texts))


@given(
    st.lists(flat | alpaca | st.fixed_dictionaries({"messages": messages}), min_size=1), st.sampled_from([None, "P"])
)
def test_the_arrow_path_equals_the_row_path(rows, system_prompt):
    fast, fast_ledger = run(*rows, system_prompt=system_prompt)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columnar, "formatted", lambda *_: [])
        slow, slow_ledger = run(*rows, system_prompt=system_prompt)
    assert (fast, fast_ledger.reasons) == (slow, slow_ledger.reasons)


def test_common_shapes_never_reach_python_rows(monkeypatch):
    monkeypatch.delattr(InstructionDataFormatter, "_by_row")
    rows, _ = run(SHAPES[0][0], SHAPES[2][0], {"prompt": "Q", "completion": "A"}, CHAT, system_prompt="S")
    assert [row["messages"][0] for row in rows] == [system("S")] * 4


def test_types():
    plain = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
    assert InstructionDataFormatter()(pa.table({"prompt": ["Q"], "completion": ["A"]})).schema.types == [plain]
    other = USES_TOOL | {"tools": [{"type": "function", "function": {"name": "g", "strict": True}}]}
    batch = InstructionDataFormatter().process(batch_of([USES_TOOL, other]), Ledger(""))
    assert batch.schema.field("messages").type.value_type.names == ["role", "content", "tool_call_id", "tool_calls"]
    assert batch.schema.field("tools").type == JSON
    assert [row["tools"] for row in filled(batch)] == [USES_TOOL["tools"], other["tools"]]


def test_the_system_prompt_goes_only_where_there_is_none():
    assert run({"messages": [system(" "), Q, A]}, system_prompt="S")[0] == [{"messages": [system("S"), Q, A]}]
    rows, _ = run(CHAT, {"messages": [system("Own"), Q, A]}, PAIR, system_prompt="S")
    assert [(row.get("messages") or row["prompt"])[0] for row in rows] == [system("S"), system("Own"), system("S")]


def test_turns_need_not_alternate():
    assert run({"messages": [A, Q, Q, A]}, alternate=False)[0] == [{"messages": [A, Q, Q, A]}]


def test_open_assistant_trees():
    def node(role, text, *replies, **more):
        return {"role": role, "text": text, "replies": list(replies), **more}

    deep = node("assistant", "A", node("prompter", "Q", node("assistant", "B")), node("prompter", "Open"), rank=0)
    replies = node("assistant", "B", rank=1), node("assistant", "Spam", deleted=True), deep
    tree = {"message_tree_id": "t", "prompt": node("prompter", "Q", *replies)}
    assert run(tree)[0] == [{"messages": [Q, A, Q, B], "message_tree_id": "t"}]
    assert [row["messages"] for row in run(tree, tree_paths="all")[0]] == [[Q, A, Q, B], [Q, B]]
    assert run({"prompt": node("prompter", "Q")})[1].reasons == {"no_reply": 1}


def test_a_mapping_beside_known_shapes():
    mapping = {"prompt": "question", "completion": "answer"}
    assert run({"question": "Q", "answer": "A"}, {"prompt": "Q", "completion": "A"}, columns=mapping)[0] == [CHAT] * 2


@pytest.mark.parametrize(
    ("rivals", "left"),
    [
        ({"instruction": "x", "output": "y"}, {"instruction": "x", "output": "y"}),
        ({"prompt": "x", "completion": "y"}, {}),
        ({"messages": [user("x"), B]}, {}),
        ({"conversations": "x", "chosen": "y", "rejected": "z"}, {"conversations": "x"}),
    ],
)
@pytest.mark.parametrize("names", [("prompt", "completion"), ("question", "response")])
def test_a_mapping_wins(rivals, left, names):
    mapping = dict(zip(names, ("q", "a"), strict=True))
    rows, ledger = run({"q": "Q", "a": "A", **rivals}, {"q": "Q", "a": None, **rivals}, columns=mapping)
    assert (rows, ledger.reasons) == ([CHAT | left], {"no_reply": 1})


def test_a_mapped_dialogue_or_system_prompt_wins():
    assert run({"chat": [Q, A], "messages": [Q, B]}, columns={"conversation": "chat"})[0] == [CHAT]
    assert run({"chat": [Q, A], **PAIR}, columns={"messages": "chat"})[0] == [CHAT]
    assert run({"chat": [Q], "prompt": "x", "chosen": "A", "rejected": "B"}, columns={"messages": "chat"})[0] == [PAIR]
    rows, _ = run({**CHAT, "rules": "S", "system": "linux"}, columns={"system_prompt": "rules"})
    assert rows == [{"messages": [system("S"), Q, A], "system": "linux"}]


@pytest.mark.parametrize(("ours", "rival"), [("context", "input"), ("input", "context")])
def test_a_mapped_context_wins(ours, rival):
    expected = {"messages": [user("Q\n\nC"), A]}
    row = {"instruction": "Q", "passage": "C", rival: "x", "output": "A"}
    assert run(row, columns={ours: "passage"})[0] == [expected | {rival: "x"}]
    assert run({"input": "Q", "passage": "C", "output": "A"}, columns={"context": "passage"})[0] == [expected]


@pytest.mark.parametrize("name", ["label", "kto_tag"])
@pytest.mark.parametrize("value", [None, -1, 0.5, 3, "", "-1"])
@pytest.mark.parametrize("row", [CHAT, {"prompt": "Q", "completion": "A"}])
def test_an_unclear_verdict_is_not_trained_on(name, value, row):
    rows, ledger = run(row | {name: value}, row | {name: False})
    assert (rows, ledger.reasons) == ([BAD], {"bad_label": 1})
    classes, _ = run(row | {name: value}, row | {name: 0}, columns={name: None})
    assert [row.get(name) for row in classes] == [value, 0]
    assert all(row["messages"] == [Q, A] for row in classes)


def test_mixed_kinds_can_be_formatted_twice():
    once = run({"instruction": "Q", "output": "A"}, BAD, PAIR)[0]
    assert run(*once)[0] == once == [CHAT, BAD, PAIR]


@pytest.mark.parametrize(
    "records",
    [[{"text": "a", "score": 1}, {"text": "b", "score": 2}], [{"text": "a"}, {"text": "b"}], ["a", "b"], []],
)
def test_a_tools_records_stay_json(records):
    asked = USES_TOOL["messages"][:2]
    (row,), _ = run({"messages": [*asked, {"role": "tool", "content": records}]})
    assert json.loads(row["messages"][2]["content"]) == records
    (row,), _ = run({"messages": [*asked, {"role": "tool", "content": PARTS[:1]}]})
    assert row["messages"][2]["content"] == "See "


def misspelt(value, spell):
    if isinstance(value, list):
        return [misspelt(item, spell) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key if key in ("category", "mask", "answer") else spell(key): (
            spell(item)
            if key in ("role", "from", "type")
            else item
            if key in ("arguments", "tools", "functions")
            else misspelt(item, spell)
        )
        for key, item in value.items()
    }


@pytest.mark.parametrize("spell", [str.upper, lambda name: f" {name.title()} "])
def test_spaces_and_case_in_names_change_nothing(spell):
    for row, expected in SHAPES + PROMPTS:
        assert run(misspelt(row, spell))[0] == [expected]
        assert run(misspelt(row, spell), row)[0] == [expected] * 2
    stage = InstructionDataFormatter(columns={"completion": "reply"})
    assert stage([{spell("prompt"): "Q", spell("reply"): "A"}]) == [CHAT]
    assert run({**CHAT, spell("messages"): 2})[0] == [{**CHAT, spell("messages"): 2}]


def test_rendering():
    ledger = Ledger("")
    batch = InstructionDataFormatter("mistral").process(batch_of([CHAT, USES_TOOL, PAIR]), ledger)
    assert batch["text"].to_pylist() == ["<s> [INST] Q [/INST] A</s>", None]
    assert batch.schema.field("text").metadata == RENDERED
    assert ledger.reasons == {"template_refused": 1}


def test_mistakes():
    with pytest.raises(CurateError, match=r"no shape with the columns question, answer.*columns="):
        InstructionDataFormatter()([{"question": "Q", "answer": "A"}])
    with pytest.raises(CurateError, match="needs a column 'qestion'"):
        InstructionDataFormatter(columns={"prompt": "qestion"})([{"question": "Q"}])
    for settings in ({"columns": {"answer": "completion"}}, {"system_prompt": ""}, {"tree_paths": "any"}):
        with pytest.raises(CurateError, match="must be"):
            InstructionDataFormatter(**settings)
