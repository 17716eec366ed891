"""Which differences between two texts of the interface would break a program, and which only add to it."""

import ast
import json

_CALLABLE = ("def", "static", "abstract")


def _entries(text):
    """Each entry's members by kind and name, with those of its bases, which are members too."""
    own, bases = {}, {}
    for line in text.splitlines():
        if line.startswith(" "):
            word, _, rest = line.strip().partition(" ")
            key = ("def" if word in _CALLABLE else word), rest.partition("(")[0].partition(" ")[0]
            own[next(reversed(own))][key] = line.strip()
        elif line and not line.startswith("#"):
            head, _, base = line.partition(" [")
            own[head], bases[head] = {}, base.removesuffix("]")

    def whole(head):
        base = bases[head]
        is_a = {("base", base): f"base {base}"} if base.startswith("class") else {}
        return (whole(base) if base else {}) | is_a | own[head]

    return {head: whole(head) for head in own if not head.startswith("group")}


def _parameters(line):
    """Those that can be given by place, each one's default (None if it has none), and those that have a name."""
    given = ast.parse(f"def {line.partition(' ')[2]}: ...").body[0].args
    by_place = [each.arg for each in (*given.posonlyargs, *given.args)]
    defaults = [*[None] * (len(by_place) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    names = [*by_place, *(each.arg for each in given.kwonlyargs)]
    found = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return given, by_place, found


def _takes_the_same_calls(old, new):
    (before, old_places, old_defaults), (after, new_places, new_defaults) = _parameters(old), _parameters(new)
    return (
        new_places[: len(old_places)] == old_places
        and len(after.posonlyargs) <= len(before.posonlyargs)
        and (not before.vararg or (after.vararg and new_places == old_places))
        and (not before.kwarg or after.kwarg)
        and all(
            name in new_defaults and default in (None, new_defaults[name]) for name, default in old_defaults.items()
        )
        and all(default is not None for name, default in new_defaults.items() if name not in old_defaults)
    )


def _is_widened(old, new):
    word, new_word = old.split()[0], new.split()[0]
    if word in _CALLABLE:
        return new_word in (word, "def" if word == "abstract" else word) and _takes_the_same_calls(old, new)
    if word == "choices":
        before, after = (json.loads(line.split(" ", 2)[2]) for line in (old, new))
        return all(choice in after for choice in before)
    if word == "order":
        return new.startswith(f"{old}, ")
    return old.split()[2:] == ["required"]


def _is_demanded(line):
    return line.startswith("abstract") or line.split()[2:3] == ["required"]


def changes(old_text, new_text):
    """Two lists of sentences: what breaks, and what is added."""
    old, new = _entries(old_text), _entries(new_text)
    breaking = [f"{head} is gone" for head in old if head not in new]
    added = [f"{head} is new" for head in new if head not in old]
    for head in (head for head in old if head in new):
        for key in old[head] | new[head]:
            before, after = old[head].get(key), new[head].get(key)
            if after is None:
                breaking.append(f"{head}: `{before}` is gone")
            elif before is None:
                (breaking if _is_demanded(after) else added).append(f"{head}: `{after}` is new")
            elif before != after:
                (added if _is_widened(before, after) else breaking).append(f"{head}: `{before}` became `{after}`")
    return breaking, added
