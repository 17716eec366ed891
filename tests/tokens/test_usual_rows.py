import time
import tracemalloc

import pytest

from curate import Tokenize
from curate.tokens.template import FAMILIES
from two_ways import chats, share_at_once

ROWS = chats(150)


def printing(content, before=""):
    turn = f"{before}<|im_start|>{{{{ m.role }}}}\n{{{{ {content} }}}}<|im_end|>\n"
    cue = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    return f"{{% for m in messages %}}{{% set c = m.content %}}{turn}{{% endfor %}}{cue}"


@pytest.mark.parametrize("family", FAMILIES)
def test_most_rows_of_each_family_are_done_at_once(sample, family):
    assert share_at_once(Tokenize(sample, chat_template=family), ROWS) > 0.5


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
@pytest.mark.parametrize("max_length", [14, 30, 50])
def test_long_rows_are_dropped_or_cut_alike(sample, overflow, max_length):
    assert share_at_once(Tokenize(sample, max_length=max_length, overflow=overflow), ROWS) > 0


@pytest.mark.parametrize(
    "content",
    [
        "c | trim",
        "c.strip() ~ ''",
        "(' ' + c).lstrip('\\n ') | string",
        "c.lstrip('\\n').rstrip() | trim",
        "('!' if 'magic' in c else '') + c",
        "('!' if c == 'it' or c.startswith('é') else '') + c",
        "c.split('</think>')[-1].replace('12', 'twelve')",
        "m.get('content') if c is string and c else 'nothing'",
        "(messages | selectattr('role', 'equalto', m.role) | list | length) ~ c",
    ],
)
def test_trimming_and_searching_are_followed(sample, content):
    assert share_at_once(Tokenize(sample, chat_template=printing(content)), ROWS) > 0.15


# Each acts only on contents unlike those that a layout is checked on, so that nothing but the tracer can notice.
@pytest.mark.parametrize(
    "condition",
    [
        "c | length == 3",
        "c[0] == 'é'",
        "c[:1] == 'é'",
        "'magic' in c.lower()",
        "'magic' in c | lower",
        "'magic' in c + '.'",
        "'magic' in m | string",
        "'magic' in m ~ ''",
        "'magic' in m | tojson",
        "'magic' in '%s' % c",
        "'magic' in '{}'.format(c)",
        "'magic' in c['lower']()",
        "c in 'it is'",
        "c in ['it']",
        "c in {'it': 1}",
        "{'it': 1}[c]",
        "{'it': 1}.get(c)",
        "'it' in {c: 1}",
        "'it' <= c < 'j'",
        "c is eq 'it'",
        "c is lower",
        "c | first == 'é'",
        "c.startswith(('é', '1'))",
        "c.strip('1') != c",
        "c.split() | length == 2",
        "m == messages[-1] and not loop.last",
        "messages | selectattr('content', 'equalto', 'it') | list",
        "messages | map(attribute='content') | map('length') | select('eq', 3) | list",
        "not loop.changed(c)",
        "'&' in ('' | safe) + c",
    ],
)
def test_any_other_look_at_the_content_is_noticed(sample, condition):
    source = printing("c", before=f"{{% if {condition} %}}!{{% endif %}}")
    assert share_at_once(Tokenize(sample, chat_template=source), ROWS[:40]) == 0


@pytest.mark.parametrize(
    "statement",
    [
        "{% for letter in c %}{{ '!' if letter == 'é' }}{% endfor %}",
        "{% filter replace('é', 'e') %}{{ c }}{% endfilter %}",
        "{% set said %}.{{ c }}{% endset %}{{ '!' if 'magic' in said }}",
        "{% macro size() %}{{ '!' if varargs | length == 3 }}{% endmacro %}{{ size(*c) }}",
    ],
)
def test_statements_that_look_at_the_content_are_noticed(sample, statement):
    assert share_at_once(Tokenize(sample, chat_template=printing("c", before=statement)), ROWS[:40]) == 0


def test_a_long_sum_is_rendered(sample):
    share_at_once(Tokenize(sample, chat_template=printing("c" + " + ''" * 220)), ROWS[:10])


def test_tracing_computes_nothing_in_a_branch_that_is_not_taken(sample):
    stage = Tokenize(sample, chat_template=printing("c", "{{ 'x' | center(200000000) | length if tools }}"))
    share_at_once(Tokenize(sample), ROWS[:10])  # Loads the kernels.
    tracemalloc.start()
    try:
        assert share_at_once(stage, ROWS[:10]) > 0
        assert tracemalloc.get_traced_memory()[1] < 150_000_000
    finally:
        tracemalloc.stop()


def test_a_template_that_is_slow_only_under_watch_is_given_up_on(sample, monkeypatch):
    monkeypatch.setattr("curate.tokens.budget.SECONDS", 0.5)
    source = "{% set long = [0] * 50000 %}{% for _ in range(1000) if long == 1 %}{% endfor %}" + printing("c")
    share_at_once(Tokenize(sample), ROWS[:10])  # Loads the kernels.
    start = time.thread_time()
    assert share_at_once(Tokenize(sample, chat_template=source), ROWS[:10]) == 0
    assert time.thread_time() - start < 10


def test_turns_that_end_in_white_space_alone(sample):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    source += "{{ 'assistant: A' if add_generation_prompt }}"
    assert share_at_once(Tokenize(sample, chat_template=source), ROWS) > 0.3


@pytest.mark.parametrize(
    ("header", "cue", "question", "answer"),
    [
        ("A:", "A:\\t", "Say", "\tit"),
        ("A:", "A:\\r\\n<think>", "Say", "\r\nit"),
        ("A:", "A:\u3000", "Say", "\u3000it"),
        ("\xa0", "\xa0", "Say\xa0", "it"),
    ],
)
def test_a_margin_that_repeats_the_templates_own_white_space(sample, header, cue, question, answer):
    turn = f"m.content if m.role == 'user' else '{header}' + m.content + '<|im_end|>'"
    source = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}{{{{ '{cue}' if add_generation_prompt }}}}"
    rows = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
        for asked, said in [(question, answer), ("Say", "it")]
    ]
    assert share_at_once(Tokenize(sample, chat_template=source), rows) == 0.5
