"""Rows with something in them for each cleaning stage to find."""

import random

import pyarrow.parquet as pq

FOOTER = "Subscribe to our newsletter for a letter every week."
PERSONAL = ("jane.roe@example.org", "555-2671", "4111 1111 1111 1111")
_WORDS = "the a garden river quiet morning with and walks over bridge people often bring their children to see"
_SPANISH = "El pan de masa madre solo lleva harina, agua y sal, y las levaduras silvestres hacen subir la masa."


def _prose(rng):
    return " ".join(rng.choices(_WORDS.split(), k=rng.randrange(40, 80))).capitalize() + "."


def pages(count):
    rng, rows = random.Random(0), []
    for n in range(count):
        body = _SPANISH * 4 if n % 11 == 1 else f"{_prose(rng)} The cafÃ© has {'free spins' if n % 13 == 2 else 'tea'}."
        page = f"<html><body><nav>Home</nav><article><p>{body}</p><p>{FOOTER}</p></article></body></html>"
        host = "www.casino.example" if n % 17 == 3 else "example.org"
        rows.append({"n": n, "url": f"https://{host}/{n}", "text": page, "label": rng.choice("aab")})
    return rows


def people(count):
    rng, rows = random.Random(0), []
    email, phone, card = PERSONAL
    for n in range(count):
        contact = rng.choice([f"Write to {email}.", f"Call (415) {phone}.", f"My card is {card}.", "Ask at the desk."])
        text = rows[-1]["text"] if n % 7 == 6 else f"{contact} {_prose(rng)}{' Spam.' * (n % 5 == 0)}"
        rows.append({"text": text, "author": email if n % 3 else "nobody"})
    return rows


def found_in(folder):
    """The personal values in each file that has any."""
    found = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        text = path.read_bytes().decode(errors="replace")
        text += str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else ""
        if values := {value for value in PERSONAL if value in text}:
            found[path] = values
    return found
