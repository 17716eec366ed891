import dataclasses
import inspect
import re
import runpy
from functools import cache
from importlib import import_module

import pytest

from docs import pages

each_package = pytest.mark.parametrize("package", ["curate", "curate_train"])


@cache
def generator():
    return runpy.run_path(str(pages.ROOT / "tools" / "api_reference.py"))


def written(package):
    return (pages.ROOT / "docs" / generator()["PAGES"][package]).read_text(encoding="utf-8")


def _entries(package):
    return dict(re.findall(r"(?ms)^## (\w+)\n(.*?)(?=^## |\Z)", written(package)))


@each_package
def test_it_is_current(package):
    is_current = written(package) == generator()["page_of"](package)
    assert is_current, "A public name, a signature, a docstring or its heading has changed. Run `make docs`."


@each_package
def test_it_has_every_public_name_with_every_argument(package):
    module = import_module(package)
    entries = _entries("curate") | _entries(package)
    assert _entries(package).keys() == set(module.__all__)
    for name in module.__all__:
        item = getattr(module, name)
        if dataclasses.is_dataclass(item):
            arguments = [field.name for field in dataclasses.fields(item) if field.init and field.name[0] != "_"]
            text = "".join(entries.get(each.__name__, "") for each in item.__mro__)
        else:
            arguments, text = inspect.signature(item).parameters if inspect.isfunction(item) else (), entries[name]
        assert all(re.search(rf"`{argument}` \||\b{argument}: ", text) for argument in arguments), name
