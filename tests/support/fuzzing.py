"""Seeded input for parsers: well-formed, and then spoilt."""

import json

_CHARACTERS = [*'[]{}",:\\\\\\"" \n\ra1', "é", "🙂", "\0", "data:", '"token_ids":[', ',"usage":{']
_SCALARS = [None, True, False, 0, -1, 7, 2**32, 2**63, -(2**63), 0.5, 1e300]
JSON_SPLINTERS = [*(bytes([byte]) for byte in b'[]{}",:\\ \n0-e.\xff'), b"\\\\", b'\\"', b"\\ud83d", b"[]", b"null"]


def any_text(rng):
    return "".join(rng.choices(_CHARACTERS, k=rng.choice([0, 1, 2, 5, 30])))


def any_value(rng, depth):
    kind = rng.randrange(5 if depth else 2)
    if kind < 2:
        return any_text(rng) if kind else rng.choice(_SCALARS)
    items = [any_value(rng, depth - 1) for _ in range(rng.choice([0, 1, 1, 2, 4]))]
    if kind == 2:
        return {any_text(rng): item for item in items}
    return items + [rng.randrange(1000) for _ in range(rng.choice([0, 0, 0, 20]))]


def any_spelling(rng, value):
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\n", " : ")])
    indent = rng.choice([None, None, 1])
    return json.dumps(value, ensure_ascii=rng.random() < 0.5, separators=separators, indent=indent).encode()


def spoilt(rng, data, splinters):
    """Half are left as they are. The others lose, gain or repeat bytes."""
    data = bytearray(data)
    for _ in range(rng.choice([0, 0, 0, 1, 1, 3])):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        new = rng.choice(
            [b"", rng.randbytes(1), rng.choice(splinters), rng.choice(splinters), data[other : other + 12]]
        )
        data[at : at + rng.choice([0, 0, 1, 1, 1, 9])] = new
    return bytes(data)


def in_pieces(rng, data):
    longest = rng.choice([1, 3, 20, 1000])
    at = 0
    while at < len(data):
        yield data[at : (at := at + rng.randint(1, longest))]
