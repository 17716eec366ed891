"""Email and IP addresses."""

import ipaddress
import re
from collections.abc import Iterator

from curate.pii.context import UNSURE, Hit, Passage, cue

# Letters beyond ASCII count up to Cyrillic. Scripts without spaces would take the whole sentence into the address.
_LOCAL_BACKWARDS = re.compile(rb"(?:[\w+%-]|\.(?!\.)|[\x80-\xbf][\xc3-\xd4]|'(?=[oOdD](?![a-zA-Z])))+")
_LETTER = rb"(?:[A-Za-z]|[\xc3-\xd4][\x80-\xbf])"
_DOMAIN = re.compile(
    rb"(?:(?:%s|[\d-]){1,63}+\.){1,8}(?P<top>xn--[a-z\d]+|[a-z]{2,24}+|%s{2,24}+)" % (_LETTER, _LETTER)
)
_NEXT_SENTENCE = re.compile(rb"(?:(?<=\.com)|(?<=\.org)|(?<=\.net)|(?<=\.edu)|(?<=\.gov))\.[A-Z][a-z]{2,}\Z")
_FILE_ENDING = re.compile(rb"png|jpe?g|gif|svg|webp|js|css|json|html?|txt|ya?ml|conf|service|socket|target|timer|slice")
_PASSWORD = re.compile(rb"://[^\s:/@\"]{0,64}:(?!\$)([^\s/?,\"\\<>{}\[\]]{3,128})\Z")

_IPV4 = re.compile(rb"(?<![A-Za-z\d])(?<!\d\.)(?:\d{1,3}\.){3}\d{1,3}(?![A-Za-z\d]|\.\d)")
_VERSION = cue(
    r"v|ver|versions?|releases?d?|build|rev|revision|firmware|kernel|patch|(?:up|down)(?:dat|grad)e[ds]?|sdk"
    r"|(?:sub)?sections?|sec|sect|chapters?|clauses?|paragraphs?|para|articles?|tables?|figures?|fig|appendix|annex"
    r"|rules?|items?|steps?|oid|ec|§+",
    r"is|was|to|number|no|and|or|[\d.]+\d",
)
_PINNED = re.compile(rb"(?:[a-z\d][=~]=|[a-z\d] ?[<>]=) ?\Z")
_NETWORK = re.compile(
    rb"(?<![a-z])(?:ips?|ipv4|inet|addr|address(?:es)?|host|hostname|dns|nameservers?|resolvers?|gateway|ping|ssh"
    rb"|proxy|router|connect\w* (?:to|from))(?![a-z])[^\n]{0,24}\Z|(?:server|client)(?: at| is)?\W{1,4}\Z|(?://|@)\Z"
)
_PORT = re.compile(rb":\d{2,5}\b|/(?:8|[12]\d|3[012])\b| port \d")
_HEADING = re.compile(rb"(?m)^\d+(?:\.\d\d?){3}\. \S")
_SUFFIX = re.compile(rb"-(?:\d{1,2}(?![\d.])|rc|alpha|beta|dev)|\.(?:tar|zip|jar|exe|whl|dll|tgz)\b")


def emails(passage: Passage, at: int, after: int) -> Iterator[Hit]:
    """Also a URL's password, which stands before the same sign."""
    text = passage.text
    if password := _PASSWORD.search(text, max(0, at - 200), at):
        yield Hit(*password.span(1), "api_key", password[1])
        return
    domain = _DOMAIN.match(text, after)
    local = domain and _LOCAL_BACKWARDS.match(text[max(0, at - 256) : at][::-1])
    if not domain or not local or _FILE_ENDING.fullmatch(domain["top"].lower()):
        return
    name = local[0].rstrip(b".+%-")
    if name and name != b"tig":  # Backwards, `git`: the user in every repository's address.
        sentence = _NEXT_SENTENCE.search(domain[0])
        start, stop = at - len(name), domain.end() - (len(sentence[0]) if sentence else 0)
        yield Hit(start, stop, "email", text[start:stop].decode().lower().encode())


def ipv4(passage: Passage, start: int, stop: int) -> Iterator[Hit]:
    text = passage.text
    for match in _IPV4.finditer(text, start, stop + 2):
        parts = list(map(int, match[0].split(b".")))
        # Loopback, multicast, masks and whole networks point at nobody.
        if max(parts) > 255 or parts[0] in (0, 127) or parts[0] >= 224 or parts[2:] == [0, 0]:
            continue
        before = passage.before(match.start())
        if _VERSION.search(before) and parts[:2] != [192, 168] and sum(part >= 32 for part in parts) < 3:
            continue
        if _NETWORK.search(before) or _PORT.match(text, match.end()):
            found = True
        elif _PINNED.search(before) or _SUFFIX.match(text, match.end()) or _HEADING.match(text, match.start()):
            found = parts[:2] == [192, 168] or sum(part >= 32 for part in parts) >= 3
        else:
            found = _unlike_a_version(parts)
        if found:
            yield Hit(*match.span(), "ip", bytes(parts))


def dotted_numbers(text: bytes) -> Iterator[Hit]:
    """All that `ipv4` could take for an address under another label."""
    return (Hit(*match.span(), UNSURE, match[0]) for match in _IPV4.finditer(text))


def _unlike_a_version(parts: list[int]) -> bool:
    if parts[0] >= 32 or (parts[0] == 10 and 0 in parts[1:3]) or parts[:2] == [10, 10] or parts[:2] == [8, 8]:
        return True
    return parts[:2] != [2, 6] and (sum(part >= 32 for part in parts) >= 2 or max(parts[1:3]) >= 100)


def ipv6(passage: Passage, start: int, stop: int) -> Iterator[Hit]:
    text = passage.text
    if text[start - 1 : start].isalpha() and start:  # The run began inside a word, as in `IPv6:` or `source:`.
        start = text.index(b":", start) + 1
    value = text[start:stop].lstrip(b".")
    if value.startswith(b":") and not value.startswith(b"::"):
        value = value[1:]
    start, value = stop - len(value), value.rstrip(b".")
    if value.endswith(b":") and not value.endswith(b"::"):
        value = value[:-1]
    if len(value) > 52 or text[start + len(value) : start + len(value) + 1].isalnum():
        return
    for spelling in (value, value.rpartition(b":")[0], value.partition(b":")[2]):  # Without a port, or a word before.
        try:
            address = ipaddress.IPv6Address(spelling.decode())
        except ValueError:
            continue
        # Slices such as `[1::2]` and names such as `A1::add` parse too, but fall outside the ranges in use.
        first = int(address) >> 112
        in_use = 0x2001 <= first < 0x4000 or 0xFC00 <= first < 0xFEC0
        if (in_use and int(address) % 2**80) or (spelling.count(b":") == 7 and len(spelling) > 23):
            start += value.index(spelling)
            yield Hit(start, start + len(spelling), "ip", address.packed)
        return
