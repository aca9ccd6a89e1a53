"""Lays sequences out in rows and batches so that little is padded and nothing is read twice."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from guard.runtime.chat import Ids

# Attention is dense within a row, so a fork pays only if it shares this many tokens...
MIN_SHARED = 8
# ...and the row stays below this size, or below twice the length of the sequence.
SMALL_TREE = 256


@dataclass
class Tree:
    """One row of a batch: sequences with a common beginning, as a prefix tree in depth-first order.

    Node j is visible from node i when `j <= i < until[j]`.
    """

    skip: int
    """Leading tokens that come from the cache, and are not nodes."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[Ids, list[int]] = field(default_factory=dict)
    """The nodes of each sequence, after `skip`."""

    def add(self, ids: Ids, shared: int) -> None:
        """Add a sequence whose first `shared` tokens are those of the one added last."""
        trunk = next(reversed(self.paths.values()), [])[: shared - self.skip]
        first = len(self.tokens)
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self.paths[ids] = trunk + list(range(first, len(self.tokens)))

    @property
    def forks(self) -> bool:
        return self.positions[-1] + 1 != self.skip + len(self.tokens)

    def until(self, length: int) -> list[int]:
        until = list(range(1, length + 1))
        for path in self.paths.values():
            for node in path:
                until[node] = path[-1] + 1
        return until


def plant(sequences: Iterable[Ids], opening: Ids, limit: int) -> list[Tree]:
    """Group distinct sequences into trees. Only rows of up to `limit` tokens fork or use the cache.

    >>> [tree.tokens for tree in plant([(1, 2, 3), (1, 2, 3, 4), (1, 5)], opening=(1,), limit=99)]
    [[2, 3, 4], [5]]
    """
    trees: list[Tree] = []
    previous: Ids = ()
    for ids in sorted(sequences):
        shared = common_length(previous, ids)
        if not trees or not _joins(trees[-1], len(ids), shared, len(opening), limit):
            # A cache needs an explicit mask, which costs a long row more than the opening does.
            cached = len(opening) < len(ids) <= min(limit, 512) and ids[: len(opening)] == opening
            shared = len(opening) if cached else 0
            trees.append(Tree(skip=shared))
        trees[-1].add(ids, shared)
        previous = ids
    return trees


def batches(trees: list[Tree], budget: int) -> Iterator[list[Tree]]:
    """Trees of like length, longest first, up to `budget` tokens a batch with padding."""
    batch: list[Tree] = []
    padding = 0
    for tree in sorted(trees, key=lambda tree: (tree.skip, -len(tree.tokens))):
        if batch:
            width = len(batch[0].tokens)
            padding += width - len(tree.tokens)
            # One more pass costs about as much as a twelfth of the budget in padding.
            full = (len(batch) + 1) * width > budget or padding > budget // 12
            if full or tree.skip != batch[0].skip:
                yield batch
                batch, padding = [], 0
        batch.append(tree)
    if batch:
        yield batch


def windows(length: int, context: int, opening: int) -> Iterator[tuple[int, int, int]]:
    """Cover a sequence longer than the context: (first token read, first new token, end).

    Each window after the first repeats the template's opening and some earlier text.

    >>> list(windows(200, context=100, opening=10))
    [(10, 0, 100), (78, 100, 168), (146, 168, 200)]
    """
    overlap = min(256, (context - opening) // 4)
    yield opening, 0, context
    # Later windows are no longer than needed, since attention is quadratic in their length.
    stride = min(context - opening, 2048) - overlap
    for start in range(context, length, stride):
        yield start - overlap, start, min(start + stride, length)


def common_length(first: Ids, second: Ids) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _joins(tree: Tree, length: int, shared: int, opening: int, limit: int) -> bool:
    size = tree.skip + len(tree.tokens) + length - shared
    if shared == tree.skip + len(tree.tokens) and not tree.forks:
        return not tree.skip or size <= limit
    return shared >= opening + MIN_SHARED and size <= min(limit, max(SMALL_TREE, 2 * length))
