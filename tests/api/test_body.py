"""Counting a body's values without parsing it."""

import asyncio
import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from wherry.api import body

texts = st.text('\\",[{aé\n', max_size=8)
documents = st.recursive(
    texts | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
)


def inner_values(document):
    """An empty list or object counts as if it held one."""
    if not isinstance(document, list | dict):
        return 0
    items = document.values() if isinstance(document, dict) else document
    return max(1, len(items)) + sum(map(inner_values, items))


@given(documents, st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
def test_values_are_counted_wherever_the_slices_end(document, slice_bytes, encoding):
    data = bytearray(json.dumps([document], ensure_ascii=False), encoding)
    with patch.object(body, "_SLICE_BYTES", slice_bytes):
        assert asyncio.run(body._most_values(body._as_utf8(data))) == inner_values([document])
