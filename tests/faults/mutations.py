"""Seeded ways to spoil good input."""

import copy

NUMBERS = [0, -1, 1, 3, 0.5, 1e-40, 1e308, -1e308, 2**31 - 1, 2**32, 2**63, -(2**63) - 1, 10**40]
TEXTS = ["", " ", "\0", "\ud800", "{{ 7 }}", "</s>", "<think>", "é" * 40, "{", "#", "null", "-1", "user", "array"]
ODD_VALUES = [None, True, False, [], {}, [[]], [None], {"": {}}, {"$ref": "#"}, *NUMBERS, *TEXTS]


def mutated(rng, value):
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        places, containers = [], [root[0]]
        for container in containers:
            for key in container if isinstance(container, dict) else range(len(container)):
                places.append((container, key))
                containers += [container[key]] * isinstance(container[key], dict | list)
        if not places:
            break
        (container, key), (other, other_key) = rng.choice(places), rng.choice(places)
        alike = TEXTS if isinstance(container[key], str) else NUMBERS
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice([rng.choice(ODD_VALUES), rng.choice(alike), other[other_key]]))
    return root[0]


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1, 5]))
    return bytes(data)
