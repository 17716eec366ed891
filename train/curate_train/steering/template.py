"""The attributes' line in a prompt, and the chat template that writes it.

A model takes the template of its data and is saved with it, so the attributes go wherever the model does, into other
programs too. The template is a preamble that adds the line to the messages, followed by the model's own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from curate.chat.messages import Message, Unusable
from curate.errors import InputError, SettingError
from curate.tokens.template import ChatTemplate
from curate_train.steering.attributes import Attribute, is_number

FORMAT_VERSION = 1
_START, _END = "{# curate-steerlm ", "{# curate-steerlm ends #}\n"
# Does what `line_of` and `with_line` do.
_PREAMBLE = """\
{% set steer = namespace(asked=attributes if attributes is defined and attributes else {}, line='Attributes:') %}
{% for name in steer.asked if name not in steer_levels %}
{{ raise_exception('This model has no attribute ' ~ name) }}
{% endfor %}
{% for name, levels in steer_levels.items() %}
{% set level = steer.asked.get(name, steer_defaults[name]) %}
{% if level not in levels %}{{ raise_exception(name ~ ' must be one of ' ~ levels) }}{% endif %}
{% set steer.line = steer.line ~ ' ' ~ name ~ '=' ~ levels[levels.index(level)] %}
{% endfor %}
{% set steer.at = 1 if steer_role == 'user' and messages and messages[0]['role'] == 'system' else 0 %}
{% if messages[steer.at:] and messages[steer.at]['role'] == steer_role %}
{% set steer.own = messages[steer.at] %}
{% if steer.own['content'] is not string %}{{ raise_exception('The content of a message must be text') }}{% endif %}
{% set steer.rest = [dict(steer.own, content=steer.line ~ '\\n\\n' ~ steer.own['content'])] + messages[steer.at + 1:] %}
{% else %}
{% set steer.rest = [{'role': steer_role, 'content': steer.line}] + messages[steer.at:] %}
{% endif %}
{% set messages = messages[:steer.at] + steer.rest %}
"""


def line_of(levels: Mapping[str, float]) -> str:
    return " ".join(["Attributes:", *(f"{name}={level}" for name, level in levels.items())])


def with_line(messages: list[Message], line: str, role: str) -> list[Message]:
    """The line opens the first message of `role`, so that none of that message's own text can stand in its place."""
    at = int(role == "user" and bool(messages) and messages[0]["role"] == "system")
    if messages[at:] and (own := messages[at])["role"] == role:
        return [*messages[:at], own | {"content": f"{line}\n\n{own['content']}"}, *messages[at + 1 :]]
    return [*messages[:at], {"role": role, "content": line}, *messages[at:]]


def role_for(template: ChatTemplate) -> str:
    """Some templates refuse a system message, leave it out, or move it to the last question. Then it is the user."""
    line = line_of({"quality": 1})
    turns = [{"role": role, "content": f"Turn {n}."} for n, role in enumerate(("user", "assistant") * 2)]

    def comes_first(role: str, count: int) -> bool:
        try:
            text = template._renderer(with_line(turns[:count], line, role), None, count % 2 == 1)
        except Unusable:
            return False
        return text.count(line) == 1 and text.find(line) < text.find("Turn 0.")

    for role in ("system", "user"):
        if all(comes_first(role, count) for count in range(1, 5)):
            return role
    raise SettingError(
        "The chat template prints neither a system message nor the user's first one as it is, so the attributes "
        "have no place in it. Pass another as chat_template=."
    )


def steered(template: ChatTemplate, attributes: Sequence[Attribute], role: str) -> str:
    note = {"format_version": FORMAT_VERSION, "attributes": list(map(asdict, attributes))}
    # The template's switches are written out, as only its text is saved with a model.
    values = json.loads(json.dumps(dict(template.variables), default=str)) | {
        "steer_levels": {each.name: list(each.levels) for each in attributes},
        "steer_defaults": {each.name: each.default for each in attributes},
        "steer_role": role,
    }
    settings = "".join(f"{{% set {name} = {value!r} %}}\n" for name, value in values.items())
    return f"{_START}{json.dumps(note)} #}}\n{settings}{_PREAMBLE}{_END}{template.source}"


def asking_for(asked: Mapping[str, float], attributes: Sequence[Attribute]) -> dict[str, dict[str, float]]:
    """The template's variables."""
    levels = {each.name: each.levels for each in attributes}
    if not isinstance(asked, Mapping) or not asked.keys() <= levels.keys():
        raise SettingError(f"SteerLM: attributes must be a dict with keys among {list(levels)}, not {asked!r}.")
    for name, level in asked.items():
        if not is_number(level) or level not in levels[name]:
            raise SettingError(f"SteerLM: {name} must be one of {list(levels[name])}, not {level!r}.")
    return {"attributes": {name: float(level) for name, level in asked.items()}}


def unsteered(source: str) -> str:
    """The model's own template."""
    return source.partition(_END)[2] if source.startswith(_START) else source


def attributes_in(source: str | None, owner: str) -> tuple[Attribute, ...]:
    if not source or not source.startswith(_START):
        raise InputError(
            f"The chat template of {owner} has no attributes. Tune the model on a Pipeline with SteerLMTokenize, or "
            "on its output folder: rows in memory do not bring their template."
        )
    try:
        note = json.loads(source.removeprefix(_START).partition(" #}")[0])
        if note["format_version"] > FORMAT_VERSION:
            raise InputError(f"{owner} was tuned with a newer version of curate. Upgrade to steer it.")
        return tuple(Attribute(**each) for each in note["attributes"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"The first line of the chat template of {owner} is damaged ({error!r}).") from error
