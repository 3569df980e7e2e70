"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Sequence

import numpy as np

from wherry.engine.cache.prefix import PrefixNode
from wherry.engine.sampler import Scores, log_softmax
from wherry.protocol.step import PAGE_TOKENS, Logits, whole_row

_ENTRY = np.dtype([("token", np.int32), ("logprob", np.float32)])


class PromptScores:
    """A table with a row for each token: its own entry, and then the best alternatives.

    The prefix cache keeps the rows of whole pages, so that a hit leaves no gap.
    """

    def __init__(self, tokens: Sequence[int], alternatives: int) -> None:
        self._table = np.zeros((len(tokens), 1 + alternatives), _ENTRY)
        self._table["token"][:, 0] = tokens
        # How many of the first tokens are done. Nothing predicts the very first, so it has 0.
        self.count = 1

    def __getitem__(self, index: int) -> Scores:
        (_, chosen), *alternatives = self._table[index].tolist()
        return Scores(chosen, alternatives if index else [])

    @property
    def is_whole(self) -> bool:
        return self.count == len(self._table)

    def outputs_for(self, start: int, end: int) -> int:
        """How many of those tokens have a row that scores the next."""
        return max(0, min(end, len(self._table) - 1) - max(start, self.count - 1))

    def add(self, row: Logits) -> None:
        entries = self._table[self.count]
        token = int(entries["token"][0])
        scores = Scores.of(log_softmax(whole_row(row)), token, len(entries) - 1)
        entries[: 1 + len(scores.alternatives)] = [(token, scores.chosen), *scores.alternatives]
        self.count += 1

    def take(self, nodes: Sequence[PrefixNode]) -> None:
        """Takes what is known of the prompt's first pages."""
        width = self._table.shape[1]
        for number in range(self.count // PAGE_TOKENS, len(nodes)):
            if (known := nodes[number].scores) is None or known.shape[1] < width:
                return
            self.count = (number + 1) * PAGE_TOKENS
            self._table[self.count - PAGE_TOKENS : self.count] = known[:, :width]

    def publish(self, node: PrefixNode, end: int) -> None:
        """Leaves rows with the node that ends at that token, and with those before it."""
        width = self._table.shape[1]
        while node.parent and (node.scores is None or node.scores.shape[1] < width):
            node.scores = self._table[end - PAGE_TOKENS : end].copy()
            node, end = node.parent, end - PAGE_TOKENS
