"""The number that a text gives as its answer."""

import re
from fractions import Fraction

# Python refuses to read far longer numbers, and no answer needs them.
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,60}(?!\d)|\d{1,200})(?:\.\d{1,200})?|(?<![\w.])\.\d{1,200}"
_SCALED = rf"(?:{_DIGITS})(?:[eE][+-]?\d\d?\b)?"
# After a word or a bracket, a dash is a subtraction, a range or a hyphen.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\]-])-[$€£]?)?(?P<top>{_SCALED})(?:/(?P<bottom>{_DIGITS}))?")
# What makes a number a part of an expression: before it, and after it. Degrees are a unit.
_OPENS = re.compile(r"(?:\^|\\sqrt|√|\\[dt]?frac|\}(?=\{))[{(]?$")
_GOES_ON = re.compile(r"\^(?!\{?\\circ)| ?(?:\\sqrt|\\pi|[√π])")
_MARKER = re.compile(r"\\boxed\{|####|<answer>|^A:|(?i:\banswer(?:\**:| is\b))", re.MULTILINE)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")


def final_number(text: str) -> Fraction | None:
    r"""The first number after the last marker that has one, such as `####`, `\boxed{` or "the answer is".

    With no such marker it is the last number. Commas between thousands, units and a currency sign are passed over.
    A number that is part of a power, a root or a multiple of π gives None.
    """
    text = _FRACTION.sub(r"\1/\2", text.replace("−", "-").replace("{,}", ",").replace("\\$", "$"))
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    marked = [marker.end() for marker in _MARKER.finditer(text, 0, numbers[-1].start())]
    chosen = next(each for each in numbers if each.start() >= marked[-1]) if marked else numbers[-1]
    if _OPENS.search(text, max(0, chosen.start() - 8), chosen.start()) or _GOES_ON.match(text, chosen.end()):
        return None
    top, bottom = (Fraction((chosen[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    return (-top if chosen["minus"] else top) / bottom if bottom else None
