"""The public interface is the one in interface.txt, and that of curate_train is documented."""

import enum
import inspect
from functools import cached_property

import pytest

from interface_changes import changes
from interface_text import PINNED, exported, interface, is_ours, own_members, returned

EARLIER = """
class lib.Base
    def run(data, limit=None, *, quiet=False)
    abstract step(x)

class lib.Config [class lib.Base]
    field name required
    field size = 8
    choices mode ["a", "b"]
    order fields name, size

command tool clean
    flag --out = 'out'
"""


def test_the_interface_is_the_pinned_one():
    pinned, now = PINNED.read_text(), interface()
    breaking, added = changes(pinned, now)
    if breaking:
        advice = "BREAKING: programs that were written against a release would stop working. Undo these:"
        pytest.fail("\n  ".join([advice, *breaking]), pytrace=False)
    if now != pinned:
        advice = "Nothing breaks. If these additions are to be kept for good, run `python tests/interface_text.py`:"
        pytest.fail("\n  ".join([advice, *(added or ["only the layout of the file differs"])]), pytrace=False)


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("limit=None,", "limit=None, more=1,", False),
        ("quiet=False", "quiet=False, more=1", False),
        ("*, quiet", "quiet", False),
        ("run(data,", "run(data=(),", False),
        ("abstract step", "def step", False),
        ("name required", "name = ''", False),
        ("size = 8", "size = 8\n    field more = 1", False),
        ('"b"]', '"b", "c"]', False),
        ("name, size", "name, size, more", False),
        ("command tool clean", "command tool new\n    argument x required\ncommand tool clean", False),
        ("data, limit", "rows, limit", True),
        ("data, limit", "data, more=1, limit", True),
        ("limit=None, *,", "*, limit=None,", True),
        ("data,", "data, /,", True),
        ("limit=None", "limit=1", True),
        ("limit=None", "limit", True),
        ("quiet=False", "quiet=False, more", True),
        (", *, quiet=False", "", True),
        ("def run", "abstract run", True),
        ("step(x)", "step(x)\n    abstract more()", True),
        (" [class lib.Base]", "", True),
        ("size = 8", "size = 9", True),
        ("size = 8", "size = 8\n    field more required", True),
        ('"a", ', "", True),
        ("name, size", "size, name", True),
        ("--out", "--output", True),
        ("tool clean", "tool tidy", True),
    ],
)
def test_a_breaking_change_is_told_from_an_addition(old, new, breaks):
    breaking, added = changes(EARLIER, EARLIER.replace(old, new))
    assert bool(breaking) == breaks and (breaking or added)


def test_a_member_may_move_into_a_base():
    moved = EARLIER.replace("    field size = 8\n", "").replace("step(x)\n", "step(x)\n    field size = 8\n")
    assert changes(EARLIER, moved) == ([], ["class lib.Base: `field size = 8` is new"])


def _is_documented(kind, name):
    """An override may rely on the docstring of one of our own bases."""
    found = (vars(each).get(name) for each in kind.__mro__ if is_ours(each))
    return any(getattr(each, "__func__", each).__doc__ for each in found if each is not None)


def test_all_that_curate_train_exports_has_a_docstring():
    lacking = []
    public = [(value, None) for name, value in exported() if name.startswith("curate_train.")]
    for value, promised in (*public, *(each for each in returned() if each[0].__module__.startswith("curate_train"))):
        # A dataclass without one gets its signature.
        own = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        if not own or own.startswith(f"{value.__name__}("):
            lacking.append(value.__name__)
        for name, member in own_members(value).items() if inspect.isclass(value) else ():
            is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
            is_public = not name.startswith("_") and name in (promised or [name]) and not isinstance(member, enum.Enum)
            if is_code and is_public and not _is_documented(value, name):
                lacking.append(f"{value.__name__}.{name}")
    assert lacking == []
