import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curate import CurateError, Filter, InstructionDataFormatter, PiiRedactor, Pipeline, read
from curate.ledger import Ledger
from curate.values import to_rows

EMAIL, PHONE, CARD = "jane@example.org", "415-555-2671", "4111111111111111"
VALUES = f"{EMAIL} {PHONE} {CARD} GB82WEST12345698765432 123-45-6789 203.0.113.7 2001:db8::7 AKIA{'A1' * 8}".split()


def conversation():
    call = {"name": "book", "arguments": json.dumps({"phone": 4155552671, "note": f"Hi\n{EMAIL}"})}
    return {
        "messages": [
            {"role": "system", "content": f"Escalate to {EMAIL}."},
            {"role": "user", "content": "It is 4155552671."},
            {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": json.dumps({"card": CARD})},
            {"role": "assistant", "content": "Booked."},
        ],
        "tools": [{"type": "function", "function": {"name": "book", "description": f"Ask {EMAIL}", "parameters": {}}}],
        "url": f"https://example.com/?u={EMAIL}",
    }


def written(tmp_path, rows):
    path = tmp_path / "in.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read(path)


def rows_of(pipeline, **options):
    rows = [row for batch in pipeline.stream(progress=False, summary=False, **options) for row in to_rows(batch)]
    return [{name: value for name, value in row.items() if value is not None and name[0] != "_"} for row in rows]


def test_every_part_of_a_conversation_is_redacted_and_its_rendering_agrees():
    rendered = InstructionDataFormatter(chat_template="chatml")
    [row] = rows_of(Pipeline([conversation()], [rendered, PiiRedactor()]))
    assert not re.search("jane|2671|4111", json.dumps(row))
    arguments = json.loads(row["messages"][2]["tool_calls"][0]["function"]["arguments"])
    assert arguments == {"phone": "[PHONE]", "note": "Hi\n[EMAIL]"}
    [later] = rows_of(Pipeline([conversation()], [InstructionDataFormatter(), PiiRedactor(), rendered]))
    assert row == later


def test_a_bare_answer_to_a_question_is_found():
    def chat(question, answer):
        return {"messages": [{"role": "assistant", "content": question}, {"role": "user", "content": answer}]}

    rows = [chat("What is your phone number?", "Sure, 4155552671"), chat("What is 4155552670 + 1?", "4155552671")]
    assert [row["messages"][1]["content"] for row in PiiRedactor()(rows)] == ["Sure, [PHONE]", "4155552671"]


def test_both_replies_are_redacted_and_a_pair_with_nothing_left_to_prefer_is_dropped():
    rows = [{"prompt": "Who?", "chosen": f"Ask {EMAIL}", "rejected": reply} for reply in (PHONE, "Ask bob@example.org")]
    kept, dropped = Pipeline(rows, [PiiRedactor()]).collect(with_dropped=True)
    assert kept == [{"prompt": "Who?", "chosen": "Ask [EMAIL]", "rejected": "[PHONE]"}]
    assert dropped["reason"].to_pylist() == ["identical_replies"]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (pa.large_string(), lambda text: text),
        (pa.string_view(), lambda text: text),
        (pa.large_list(pa.list_(pa.string())), lambda text: [[None, text], None, []]),
        (pa.list_(pa.string(), 2), lambda text: ["x", text]),
        (pa.map_(pa.string(), pa.string()), lambda text: [(text, "x"), ("y", text)]),
        (pa.struct([("n", pa.int8()), ("s", pa.string())]), lambda text: {"n": 1, "s": text}),
    ],
)
def test_columns_of_any_type_keep_it(kind, shape):
    column = pa.array([shape("cut"), None, shape(EMAIL), shape("plain")], kind)
    result = PiiRedactor().process(pa.record_batch({"x": column})[1:], Ledger("pii"))["x"]
    assert result.type == kind
    assert result.to_pylist() == [None, shape("[EMAIL]"), shape("plain")]


def test_structs_and_json_columns_are_redacted_alike():
    meta = {EMAIL: "a", "bob@example.org": "b", "phone": 4155552671, "mobileNumber": "467 3395", "id": int(CARD)}
    expected = {"[EMAIL] 2": "a", "[EMAIL]": "b", "phone": None, "mobileNumber": "[PHONE]", "id": int(CARD)}
    as_struct, as_json = [{"meta": meta}], [{"meta": meta}, {"meta": [PHONE, 3]}, {"meta": None}]
    assert PiiRedactor()(as_struct) == [{"meta": expected}]
    assert PiiRedactor()(as_json) == [{"meta": expected}, {"meta": ["[PHONE]", 3]}, {"meta": None}]


def test_columns_limit_the_work():
    assert PiiRedactor(columns="a")([{"a": EMAIL, "b": EMAIL}]) == [{"a": "[EMAIL]", "b": EMAIL}]


def test_stand_ins_follow_the_value_and_the_key():
    texts = [*VALUES, EMAIL.upper(), "+1 (415) 555 2671", "4111 1111 1111 1111", "bob@example.org"]
    first = PiiRedactor(action="replace")(texts)
    assert first[-4:-1] == first[:3]
    assert len(set(first)) == len(VALUES) + 1
    assert not set(first) & {*texts, *PiiRedactor(action="replace")(texts)}
    keyed = [PiiRedactor(action="replace", key=key)(texts) for key in ("one", b"one", "two")]
    assert keyed[0] == keyed[1]
    assert not set(keyed[0]) & set(keyed[2])


def test_workers_and_batch_sizes_agree_even_on_a_random_key(tmp_path):
    rows = [{"text": f"{value} and {number}", "extra": [value, number]} for number, value in enumerate(VALUES * 3)]
    pipeline = Pipeline(written(tmp_path, rows), [PiiRedactor(action="replace")])
    assert rows_of(pipeline, workers=1) == rows_of(pipeline, workers=2, batch_size=2)


def test_dropping_gives_counts_and_annotating_changes_no_text():
    texts = [f"{EMAIL}, {EMAIL}, {PHONE}", "plain"]
    kept, dropped = Pipeline(texts, [PiiRedactor(action="drop", types=["email", "phone"])]).collect(with_dropped=True)
    assert kept == ["plain"]
    assert json.loads(dropped["detail"][0].as_py()) == {"pii_values": 3, "email": 2, "phone": 1}
    assert PiiRedactor(annotate=True, types="email")(texts) == [
        {"text": texts[0], "pii_reason": "pii", "pii_email": 2},
        {"text": "plain", "pii_reason": None, "pii_email": 0},
    ]
    assert PiiRedactor(annotate=True).scrubber() is None


@pytest.mark.parametrize("settings", [{}, {"action": "drop"}, {"action": "replace", "key": "open-sesame"}])
def test_the_output_holds_neither_values_nor_the_key(tmp_path, settings):
    texts = pa.array([*VALUES, "plain"])
    coded = texts.dictionary_encode()  # A dictionary outlives the rows that used it.
    table = pa.table({"text": texts, "coded": coded, "nested": pa.StructArray.from_arrays([coded], ["x"])})
    stage = PiiRedactor(**settings)
    stages = [Filter(lambda row: row["text"] != EMAIL), stage]
    Pipeline(table, stages).run(tmp_path, workers=1, progress=False, summary=False)
    seen = repr(stage) + (tmp_path / "manifest.json").read_text()
    for path in [*tmp_path.glob("data/*/*.parquet"), *tmp_path.glob("dropped/*.parquet")]:
        for column in pq.read_table(path).flatten().columns:
            seen += str([getattr(chunk, "dictionary", chunk).to_pylist() for chunk in column.chunks])
    assert "plain" in seen
    assert not [value for value in [*VALUES, "open-sesame"] if value in seen]


def test_the_scrubber_masks_details_and_keeps_their_numbers():
    detail = {"text": f"a\n{EMAIL}\t{PHONE}", "cell": "467 3395", "bare": "4673395", "twin_line": 12345678, "s": 0.25}
    result = PiiRedactor(action="replace").scrubber()(pa.array([None, json.dumps(detail), "plain"]))
    assert result.type == pa.string()
    assert result.to_pylist()[::2] == [None, "plain"]
    changes = {"text": "a\n[EMAIL]\t[PHONE]", "cell": "[PHONE]", "bare": "[PHONE]"}
    assert json.loads(result[1].as_py()) == detail | changes
    assert PiiRedactor().scrubber()(pa.array(["It is 4673395."])).to_pylist() == ["It is [NUMBER]."]


def test_copies_that_would_keep_the_values_are_refused():
    with pytest.raises(CurateError, match="before Tokenize"):
        PiiRedactor()([{"text": EMAIL, "input_ids": [1, 2]}])
    stages = [InstructionDataFormatter(chat_template="chatml"), PiiRedactor(columns="messages")]
    with pytest.raises(CurateError, match="Name both"):
        Pipeline([conversation()], stages).collect()
    for name, message in (("n", "holds int64"), ("absent", "needs a column")):
        with pytest.raises(CurateError, match=message):
            PiiRedactor(columns=name)([{"n": 1}])


@pytest.mark.parametrize(
    "settings",
    [
        {"action": "hash"},
        {"types": ["mail"]},
        {"types": []},
        {"types": ["person"]},
        {"types": ["email"], "model": "a/b"},
        {"types": ["email"], "regions": ["GB"]},
        {"regions": ["UK"]},
        {"regions": None},
        {"device": "cpu"},
        {"columns": "_source"},
        {"key": "open-sesame"},
        {"action": "replace", "key": ["open-sesame"]},
        {"action": "replace", "annotate": True},
    ],
)
def test_wrong_settings_fail_early_and_show_no_key(settings):
    with pytest.raises(CurateError, match="PiiRedactor") as error:
        PiiRedactor(**settings)
    assert "sesame" not in str(error.value)
