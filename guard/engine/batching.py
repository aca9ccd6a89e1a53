"""Lays sequences out in rows and batches so that little is padded and nothing is read twice."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from guard.text.passage import Ids

# Attention is dense within a row, so a fork pays only if it shares this many tokens...
MIN_SHARED = 8
# ...and the row stays below this size, or below twice the length of the sequence.
SMALL_TREE = 256
# The cache and packing need an explicit mask, which costs more than they save in a row that is
# longer than this, and than so many times the cached opening.
MASKED_ROW, MASKED_OPENINGS = 512, 6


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

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, ids: Ids, shared: int) -> None:
        """Add a sequence whose first `shared` tokens are those of the one added last."""
        trunk = next(reversed(self.paths.values()), [])[: shared - self.skip]
        first = len(self)
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self.paths[ids] = trunk + list(range(first, len(self)))

    def graft(self, other: "Tree") -> None:
        """Put a tree with the same `skip` beside this one. Neither sees the other."""
        self.paths |= {ids: [len(self) + n for n in path] for ids, path in other.paths.items()}
        self.tokens += other.tokens
        self.positions += other.positions

    @property
    def forks(self) -> bool:
        return self.positions[-1] + 1 != self.skip + len(self)

    def until(self, length: int) -> list[int]:
        until = list(range(1, length + 1))
        for path in self.paths.values():
            for node in path:
                until[node] = path[-1] + 1
        return until


def build_trees(sequences: Iterable[Ids], opening: Ids, limit: int) -> list[Tree]:
    """Group distinct sequences into trees. Only rows of up to `limit` tokens fork or use the cache.

    >>> trees = build_trees([(1, 2, 3), (1, 2, 3, 4), (1, 5)], opening=(1,), limit=99)
    >>> [tree.tokens for tree in trees]
    [[2, 3, 4], [5]]
    """
    trees: list[Tree] = []
    previous: Ids = ()
    for ids in sorted(sequences):
        shared = common_length(previous, ids)
        if not trees or not _joins(trees[-1], len(ids), shared, len(opening), limit):
            short = len(opening) < len(ids) <= _longest_masked(len(opening), limit)
            shared = len(opening) if short and ids[: len(opening)] == opening else 0
            trees.append(Tree(skip=shared))
        trees[-1].add(ids, shared)
        previous = ids
    return trees


def batches(trees: list[Tree], budget: int, limit: int) -> Iterator[list[Tree]]:
    """Rows of like length, longest first, up to `budget` tokens a batch with padding.

    In rows of up to `limit` tokens, short trees take the place of padding.

    >>> trees = build_trees([(1, 2, 3), (4, 5), (6,)], opening=(), limit=99)
    >>> [[row.tokens for row in batch] for batch in batches(trees, budget=99, limit=99)]
    [[[1, 2, 3], [4, 5, 6]]]
    """
    for skip in sorted({tree.skip for tree in trees}):
        waiting = sorted((tree for tree in reversed(trees) if tree.skip == skip), key=len)
        while waiting:
            batch, padding = [waiting.pop()], 0
            widest = _longest_masked(skip, limit) - skip
            # Each row holds a copy of the cached opening, so a long one calls for fewer rows.
            _fill(batch[0], waiting, min(skip // 2, widest))
            width = len(batch[0])
            while waiting and (len(batch) + 1) * width <= budget:
                row = waiting.pop()
                if width <= widest:
                    _fill(row, waiting, width)
                padding += width - len(row)
                # One more pass costs about as much as a twelfth of the budget in padding.
                if padding > budget // 12:
                    insort(waiting, row, key=len)
                    break
                batch.append(row)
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


def _longest_masked(opening: int, limit: int) -> int:
    return min(limit, max(MASKED_ROW, MASKED_OPENINGS * opening))


def _fill(row: Tree, waiting: list[Tree], width: int) -> None:
    """Graft on the longest trees that fit. `waiting` is sorted by length."""
    while fitting := bisect_right(waiting, width - len(row), key=len):
        row.graft(waiting.pop(fitting - 1))


def _joins(tree: Tree, length: int, shared: int, opening: int, limit: int) -> bool:
    size = tree.skip + len(tree) + length - shared
    if shared == tree.skip + len(tree) and not tree.forks:
        return not tree.skip or size <= limit
    return shared >= opening + MIN_SHARED and size <= min(limit, max(SMALL_TREE, 2 * length))
