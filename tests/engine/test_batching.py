from guard.engine.batching import batches, build_trees

OPENING = tuple(range(1000, 1240))


def test_short_texts_share_rows_after_a_long_opening():
    texts = [OPENING + (number,) * 10 for number in range(60)]
    (batch,) = batches(build_trees(texts, OPENING, limit=4096), budget=768, limit=4096)
    assert [len(row) for row in batch] == [120] * 5
    assert sorted(ids for row in batch for ids in row.paths) == texts


def test_rows_stay_within_the_limit_of_an_exact_mask():
    texts = [OPENING + (number,) * 10 for number in range(60)]
    found = batches(build_trees(texts, OPENING, limit=270), budget=768, limit=270)
    assert {row.skip + len(row) for batch in found for row in batch} == {270}


def test_a_long_opening_is_not_read_again_for_a_long_text():
    (tree,) = build_trees([OPENING + (1,) * 600], OPENING, limit=4096)
    assert len(tree) == 600
