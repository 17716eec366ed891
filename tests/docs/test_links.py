import re
from urllib.parse import unquote, urlsplit

import pytest

from docs import pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


def _targets(page):
    parts = [urlsplit(link) for link in pages.links(page)]
    local = [link for link in parts if not link.scheme]
    return [((page.parent / link.path).resolve() if link.path else page, unquote(link.fragment)) for link in local]


@each_page
def test_links_and_anchors_resolve(page):
    for file, anchor in _targets(page):
        assert file.exists(), file
        assert not anchor or anchor in pages.anchors(file), f"{file.name}#{anchor}"


@each_page
def test_the_repository_has_the_files_that_are_named(page):
    text = "\n".join([*pages.code_spans(page), *(block.text for block in pages.blocks(page))])
    for name in re.findall(r"(?<![\w/.])(?:benchmarks|pipelines|tests|tools)/[\w/]+\.py", text):
        assert (pages.ROOT / name).exists(), name


def test_the_readme_leads_to_every_page():
    readme, *others = pages.PAGES
    assert set(others) <= {file for file, _ in _targets(readme)}
