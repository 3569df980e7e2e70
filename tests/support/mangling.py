"""Sound documents with one value swapped for an odd one, or left out."""

import copy
import os
import random
from contextlib import contextmanager

from wherry.errors import WherryError

CASES = int(os.environ.get("MANGLED_CASES", 80))
ABSENT = object()
ODD = [
    *(ABSENT, None, True, 0, -1, -2, 0.5, 2**31, 2**63, -(2**64), 1e308, 1e-320),
    *("", " ", "\0", "../x", "{{", "é" * 300, [], [None], [[]], [""], [-1], [2**40], [{}]),
    *({}, {"": None}, {"type": []}, {"$ref": "#"}, {"type": "x"}),
]


def variants(document, seed, values=ODD, count=CASES):
    """Pairs of a description and a document."""
    cases = [(place, value) for place in _places(document) for value in values]
    random.Random(seed).shuffle(cases)
    for place, value in cases[:count]:
        yield f"{place} = {value!r:.30}", _mangled(document, place, value)


@contextmanager
def noting(failures, description):
    try:
        yield
    except Exception as error:
        if not isinstance(error, WherryError) or "internal error" in str(error):
            failures.append(f"{description}: {error!r:.200}")


def _places(value):
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        # The items of a vocabulary are all alike.
        for key in keys[:3] if len(keys) > 100 else keys:
            yield (key,)
            yield from ((key, *rest) for rest in _places(value[key]))


def _mangled(document, place, value):
    holder = document = copy.deepcopy(document)
    for key in place[:-1]:
        holder = holder[key]
    if value is ABSENT:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return document
