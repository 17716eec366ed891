import re
from html import unescape

import pytest
from hypothesis import given, settings

import plain_rules
from curate import C4Filter, CurateError, FineWebFilter, GopherQualityFilter, GopherRepetitionFilter, TextQualityFilter
from texts import c4_pages, chat, jsonl, prose, run, some_texts

RULES = {
    TextQualityFilter: plain_rules.text_quality,
    GopherQualityFilter: plain_rules.gopher_quality,
    GopherRepetitionFilter: plain_rules.gopher_repetition,
    C4Filter: plain_rules.c4,
    FineWebFilter: plain_rules.fineweb,
}
every_filter = pytest.mark.parametrize("kind", RULES)


def reasons(stage, rows):
    dropped = run(stage, rows)[1]
    return [dropped[row]["reason"] if row in dropped else None for row in range(len(rows))]


def assert_equal_to_the_plain_rules(texts):
    expected = [[rules(text) for rules in RULES.values()] for text in texts]
    for number, kind in enumerate(RULES):
        assert reasons(kind(), texts) == [row[number] for row in expected], kind.__name__
    cleaned = ["\n".join(plain_rules.c4_lines(text)) for text in texts]
    lenient = C4Filter(min_sentences=None, drop_lorem_ipsum=False, drop_curly_brackets=False)
    assert lenient(texts) == cleaned


def test_every_c4_page_gets_the_verdict_of_the_plain_rules(data):
    pages = c4_pages(data)
    assert len(pages) == 2000
    assert_equal_to_the_plain_rules(pages)


@pytest.mark.slow
def test_so_does_every_kernel_document(data):
    assert_equal_to_the_plain_rules([row["text"] for row in jsonl(next(data.glob("near_duplicates/*.gz")))])


@settings(max_examples=40)
@given(some_texts)
def test_so_does_odd_text(texts):
    assert_equal_to_the_plain_rules([*texts, *(prose(1, 48) + "\n" + text for text in texts)])


def lines_of(template, count=12):
    return "\n".join(template.format(prose(seed, 8)[:-1]) for seed in range(count))


@pytest.mark.parametrize(
    ("stage", "text", "detail"),
    [
        (TextQualityFilter(), prose(1, 49), {"reason": "too_short", "tokens": 49, "limit": 50}),
        (TextQualityFilter(max_tokens=119), prose(1), {"reason": "too_long", "tokens": 120}),
        (TextQualityFilter(), prose(1, 100) + " #" * 6 + " ..." * 5, {"symbol_to_word_ratio": 0.11}),
        (TextQualityFilter(), prose(1, 48) + "\nRead more" * 4, {"line_repetition_fraction": 3 / 8}),
        (TextQualityFilter(), "ab " * 60, {"reason": "short_words", "mean_word_length": 2}),
        (GopherQualityFilter(), "abcdefghijk " * 60, {"reason": "long_words", "mean_word_length": 11}),
        (GopherQualityFilter(), lines_of("• {}"), {"bullet_lines": 1}),
        (GopherQualityFilter(), prose(1) + "\n" + lines_of("{}…", 6), {"ellipsis_lines": 6 / 16}),
        (GopherQualityFilter(), prose(1, 75) + " 2024" * 25, {"words_with_letter": 0.75}),
        (GopherQualityFilter(), "the " + "lamp " * 60, {"reason": "few_stop_words", "stop_words": 1}),
        (GopherRepetitionFilter(), "one\n\ntwo\n\none", {"duplicate_paragraphs": 1 / 3}),
        (GopherRepetitionFilter(), "aa bb cc dd aa bb ee ff gg hh", {"top_2gram_chars": 8 / 20}),
        (GopherRepetitionFilter(), "aa aa aa bb cc dd ee ff gg hh", {"top_2gram_chars": 6 / 20}),
        (C4Filter(), prose(1) + "\nLOREM ipsum", {"reason": "lorem_ipsum"}),
        (C4Filter(), prose(1) + "\nf() {", {"reason": "curly_bracket"}),
        (C4Filter(), "It is 3.5 m. Is it? Yes!\nSo it is.\nHome", {"reason": "few_sentences", "sentences": 4}),
        (FineWebFilter(), lines_of("{}"), {"punctuated_lines": 0}),
        (FineWebFilter(), "One.\nTwo.\nThree.\n" + prose(1, 12), {"short_lines": 0.75}),
        (FineWebFilter(), prose(1, 12) + "\n" + prose(1, 12), {"duplicate_line_chars": 0.5}),
        (FineWebFilter(), prose(1, 10) + "\n" * 4, {"newlines_per_word": 0.4}),
    ],
)
def test_rules_by_hand(stage, text, detail):
    kept, dropped = run(stage, [prose(0, 96), text])
    assert kept == [prose(0, 96)]
    assert detail.items() <= dropped[1].items()


def test_the_first_occurrence_counts_as_in_the_paper_unless_told_not_to():
    text = "a b c d e 1 2 3 4 5 a b c d e 6 7 8 9 0"
    shares = [GopherRepetitionFilter(annotate=True, count_first=first)([text])[0] for first in (True, False)]
    assert [row["gopher_repetition_duplicate_5gram_chars"] for row in shares] == [0.5, 0.25]


def test_c4_keeps_the_lines_that_are_sentences():
    page = "Home | About\n  Cats purr.[1] So they say.[citation needed] \nYes.\nEnable JavaScript to go on.\n"
    page += f'We use cookies here.\nAnd so on and on...\nA {"x" * 1001} b.\nShe said "it is so"\n他说这是真的。'
    assert C4Filter(min_sentences=1)([page]) == ['Cats purr. So they say.\nShe said "it is so"\n他说这是真的。']
    assert C4Filter(min_sentences=1, boilerplate=["PURR"], require_terminal_punctuation=False)([page])[0].startswith(
        "Enable JavaScript"
    )


@pytest.mark.parametrize("kind", [TextQualityFilter, GopherRepetitionFilter])
def test_blank_lines_are_not_repetition(kind):
    text = prose(1).replace("\n", "\n\n \n\r\n\n")
    assert kind()([text]) == [text]


def test_punctuation_is_not_a_word_in_the_rule_on_letters():
    text = prose(1).replace(" ", " , ( ")
    assert GopherQualityFilter()([text]) == [text]


def test_a_limit_of_none_turns_its_rule_off():
    assert GopherQualityFilter(min_words=None, min_stop_words=None)(["Some words"]) == ["Some words"]
    assert GopherRepetitionFilter(max_top_ngram_chars=None, max_duplicate_ngram_chars=None)(["a " * 50]) == ["a " * 50]


@every_filter
def test_annotating_keeps_every_row_and_gives_the_same_verdicts(kind):
    rows = [{"text": text, "id": n} for n, text in enumerate([prose(1) + "\nMenu", "ab ab ab ab", None, ""])]
    annotated = kind(annotate=True)(rows)
    assert [{"text": row["text"], "id": row["id"]} for row in annotated] == rows
    assert [row[f"{kind._prefix}_reason"] for row in annotated] == reasons(kind(), rows)
    assert reasons(kind(), rows)[:3:2] == [None, "no_text"]


def declaration(data, language):
    page = (data / "multilingual" / "udhr" / f"{language}.html").read_text(encoding="utf-8")
    blocks = re.findall(r"<(p|h\d)\b[^>]*>(.*?)</\1>", page, re.DOTALL)
    return "\n".join(unescape(re.sub(r"<[^>]+>", "", text)).strip() for _, text in blocks)


@every_filter
@pytest.mark.parametrize("language", ["cmn_hans", "jpn", "tha", "arb", "hin", "kor", "rus"])
def test_no_script_is_wiped_out(data, kind, language):
    english, other = declaration(data, "eng"), declaration(data, language)
    assert len(other) > 2000
    verdicts = reasons(kind(), [english, other])
    assert verdicts[1] is None or verdicts[0] is not None, verdicts
    if kind is C4Filter:
        assert len(kind()([other])[0]) / len(other) > 0.9 * len(kind()([english])[0]) / len(english)


@pytest.mark.parametrize("language", ["cmn_hans", "jpn", "tha"])
def test_word_counts_are_scaled_by_script(data, language):
    english, other = TextQualityFilter(annotate=True)([declaration(data, "eng"), declaration(data, language)])
    assert other["quality_tokens"] == pytest.approx(english["quality_tokens"], rel=0.15)


def test_english_rules_spare_other_languages_but_not_noise():
    german = "Der Hund lief mit dem Kind durch den Garten und die Katze schlief auf der Mauer. " * 4
    noise = "qzx vbnm plkj wrtp " * 15
    assert reasons(GopherQualityFilter(), [german, noise]) == [None, "few_stop_words"]
    assert reasons(GopherQualityFilter(english=True), [german, noise]) == ["few_stop_words"] * 2
    assert reasons(GopherQualityFilter(english=False), [german, noise]) == [None, None]


def test_a_conversation_is_measured_without_its_system_turn():
    rows = [chat("one two", "three four", system=prose(1)), chat("one two", "three four five")]
    kept, dropped = run(TextQualityFilter(min_tokens=5), rows)
    assert (kept, dropped[0]["tokens"]) == (rows[1:], 4)


def test_c4_edits_messages_and_drops_a_conversation_that_would_lose_one():
    rows = [chat("Is it so?[1]", prose(1) + "\nMenu", system="Be brief"), chat("hi", prose(2))]
    kept, dropped = run(C4Filter(), rows)
    assert kept == [chat("Is it so?", prose(1), system="Be brief")]
    assert dropped[1]["reason"] == "emptied_message"


def test_tokens_are_the_tokenizers_when_one_is_given(hub_model):
    from transformers import AutoTokenizer

    text = "Antidisestablishmentarianism notwithstanding"
    [row] = TextQualityFilter(tokenizer=hub_model(), annotate=True)([text])
    assert row["quality_tokens"] == len(AutoTokenizer.from_pretrained(hub_model())(text)["input_ids"]) > 2


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: TextQualityFilter(min_tokens=9, max_tokens=8), "min_tokens"),
        (lambda: TextQualityFilter(max_line_repetition_fraction=30), "max_line_repetition_fraction"),
        (lambda: GopherQualityFilter(stop_words="the"), "stop_words"),
        (lambda: GopherRepetitionFilter(max_top_ngram_chars={1: 0.2}), "max_top_ngram_chars"),
        (lambda: C4Filter(boilerplate=[""]), "boilerplate"),
        (lambda: FineWebFilter(annotate="yes"), "annotate"),
        (lambda: FineWebFilter()([{"body": "x"}]), "columns present are: body"),
        (lambda: FineWebFilter(columns="n")([{"n": 1}]), "holds int64"),
        (lambda: C4Filter()([{"text": "x", "input_ids": [1]}]), "before Tokenize"),
    ],
)
def test_errors_name_the_cause(build, named):
    with pytest.raises(CurateError, match=named):
        build()


@pytest.mark.parametrize(
    "form", [str, lambda text: [{"role": "assistant", "content": text}]], ids=["plain", "messages"]
)
@pytest.mark.parametrize(
    ("stage", "junk"),
    [(C4Filter(), "\nHome | About"), (TextQualityFilter(remove_html=True), "<script>x()</script>")],
    ids=["c4", "html"],
)
def test_an_edit_leaves_no_pair_with_equal_or_empty_replies(stage, junk, form):
    replies = [prose(2) + junk, junk, prose(3) + junk]
    rows = [{"prompt": prose(1), "chosen": form(prose(2)), "rejected": form(reply)} for reply in replies]
    kept, dropped = run(stage, rows)
    assert [row["rejected"] for row in kept] == [form(prose(3))]
    assert [dropped[row]["reason"] for row in (0, 1)] == ["identical_replies", "emptied_message"]


def test_a_pair_is_judged_without_its_rejected_reply():
    good, bad = prose(1), "Buy now\n" * 40
    pairs = [
        {"prompt": "Go on.", "chosen": a, "rejected": b} for a, b in ((good, good + " No."), (good, bad), (bad, good))
    ]
    assert TextQualityFilter()(pairs) == pairs[:2]


def test_a_completion_that_answers_nothing_does_not_hide_the_text():
    rows = [{"text": prose(1), "completion": "done"}]
    assert TextQualityFilter()(rows) == rows
