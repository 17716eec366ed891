import socket
import subprocess
import sys

import pytest

from curate import CurateError, Ledger, MainContentExtractor, Pipeline
from curate.stages import extract

PARAGRAPHS = [
    "The tide mill at the mouth of the river ground wheat for three centuries, until steam made it too slow to pay.",
    "Its pond filled twice a day, and the miller slept whenever the moon allowed, which was seldom at the same hour.",
    "Volunteers rebuilt the wheel from oak & elm, and it now turns on the first Sunday of every month in the summer.",
]
BODY = "".join(f"<p>{text.replace('&', '&amp;')}</p>" for text in PARAGRAPHS)
ARTICLE = "\n".join(PARAGRAPHS)
EMPTY = "<html><head><script>start()</script></head><body><div id='app'></div></body></html>"


def page(article=BODY, after="", head=""):
    return (
        f"<!doctype html><html><head>{head}</head><body><nav><a href='/'>Home</a><a href='/shop'>Shop</a></nav>"
        f"<article>{article}</article>{after}<footer>All rights reserved.</footer></body></html>"
    )


def test_the_article_is_kept_each_time_and_from_any_wrapping():
    pages = [page()] * 5 + [f"<div>{BODY}</div>", page().removesuffix("</html>"), "\ufeff\n" + page()]
    assert MainContentExtractor()(pages) == [ARTICLE] * len(pages)
    [warned] = MainContentExtractor()(["Warning: no cache\n" + page()])
    assert ARTICLE in warned and "<" not in warned


def test_text_that_is_not_a_page_stays_and_is_counted():
    texts = [
        "a < b",
        "Close it with </div>.",
        "<think>Hm.</think> Yes.",
        f"Write {page()} in a file.",
        "http://a.test/",
    ]
    [batch], ledger = Pipeline(texts).stream(workers=1), Ledger("")
    assert MainContentExtractor().process(batch, ledger)["text"].to_pylist() == texts
    assert ledger.counts == {"not_html": len(texts)}


def test_empty_pages_are_dropped_or_flagged():
    rows = [{"text": EMPTY}, {"text": page()}, {"text": None}]
    kept, dropped = Pipeline(rows, [MainContentExtractor()]).collect(with_dropped=True)
    assert kept == [{"text": ARTICLE}] and sorted(dropped["reason"].to_pylist()) == ["no_main_content", "no_text"]
    found = [tuple(row.values()) for row in MainContentExtractor(annotate=True)(rows)]
    assert found == [(EMPTY, "no_main_content"), (ARTICLE, None), (None, "no_text")]


def test_messages_and_named_columns():
    turns = [{"role": "user", "content": page()}, {"role": "assistant", "content": "A mill."}]
    [row] = MainContentExtractor()([{"messages": turns}])
    assert [turn["content"] for turn in row["messages"]] == [ARTICLE, "A mill."]
    assert MainContentExtractor(columns="html")([{"html": page(), "text": EMPTY}]) == [{"html": ARTICLE, "text": EMPTY}]


def test_comments_and_tables_are_optional():
    table = "<table><tr><td>Wheel diameter</td><td>five metres</td></tr></table>"
    pages = [page(BODY + table, "<div id='comments'><p>We went last June and loved the bread.</p></div>")]
    [usual], [other] = MainContentExtractor()(pages), MainContentExtractor(comments=True, tables=False)(pages)
    assert "five metres" in usual and "last June" not in usual
    assert "five metres" not in other and "last June" in other


def test_nothing_is_fetched(tmp_path):
    (tmp_path / "private").write_text("PRIVATE")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        doctype = f'<!DOCTYPE html SYSTEM "{url}" [<!ENTITY x SYSTEM "{(tmp_path / "private").as_uri()}">]>'
        head = (
            f"<meta http-equiv=refresh content='0;url={url}'><link rel=canonical href={url}><script src={url}></script>"
        )
        linked = page(f"{BODY}<p>&x;</p><img src={url}><iframe src={url}></iframe>", head=head)
        texts = MainContentExtractor()([linked, linked.replace("<!doctype html>", doctype), url])
        assert ARTICLE in texts[0] and "PRIVATE" not in "".join(texts)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_nothing_is_said_of_a_missing_socks_client():
    script = "import sys; sys.modules['socks'] = None; from curate.stages.extract import _trafilatura; _trafilatura()"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""


def test_malformed_pages_do_not_end_the_run():
    pages = ["<html>" + "<div>" * 5000 + BODY, "<html>\0<p>\x01\ufffe</p>", "<html", page()]
    kept, dropped = Pipeline(pages, [MainContentExtractor()]).collect(with_dropped=True)
    assert kept[-1] == ARTICLE and len(kept) + len(dropped) == len(pages)


def test_wrong_settings_and_a_missing_library_are_refused(monkeypatch):
    with pytest.raises(CurateError, match="favor"):
        MainContentExtractor(favor="both")
    monkeypatch.setattr(extract, "find_spec", lambda name: None)
    with pytest.raises(CurateError, match=r"pip install '\.\[extract\]'"):
        MainContentExtractor()
