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


@given(documents, st.integers(1, 9))
def test_values_are_counted_wherever_the_slices_end(document, slice_bytes):
    data = bytearray(json.dumps([document], ensure_ascii=False), "utf-8")
    with patch.object(body, "_SLICE_BYTES", slice_bytes):
        assert asyncio.run(body._most_values(data)) == inner_values([document])
