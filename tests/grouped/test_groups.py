import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from mixot.groups import Groups

X = [0.5, 1.5, 2.5, 3.5]
WORDS = ["pear", "fig", "pear", "apple"]


@pytest.mark.parametrize(
    "labels",
    [
        WORDS,
        np.array(WORDS),
        pd.Series(WORDS),
        pd.Series(WORDS, dtype="category"),
        pl.Series(WORDS),
        pl.Series(WORDS, dtype=pl.Categorical),
        [30, 7, 30, -1],
        jnp.array([30, 7, 30, -1]),
        [("b", 2), ("b", 1), ("b", 2), ("a", 9)],
        pd.Series(np.array(["2003", "2002", "2003", "2001"], "datetime64[ns]")),
    ],
)
def test_groups_follow_their_sorted_labels(labels):
    groups = Groups(X, labels, repeats=[1, 2, 3, 0])
    assert groups.labels.tolist() == [2, 1, 2, 0]
    assert all(
        label == groups.names[code] for label, code in zip(labels, [2, 1, 2, 0], strict=True)
    )
    assert groups.sizes.tolist() == [0, 2, 4]


def test_labels_that_cannot_be_sorted_stay_distinct():
    assert Groups(X, ["1", 1, "1", 2]).names == ("1", 1, 2)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", None, "a"],
        ["a", "b", np.nan, "a"],
        np.array([1, 2, np.nan, 1]),
        pd.Series([1, 2, None, 1], dtype="Int64"),
        pd.Series(["a", "b", None, "a"], dtype="string"),
        pl.Series(["a", "b", None, "a"]),
        np.ma.array([1, 2, 3, 1], mask=[0, 0, 1, 0]),
        np.array(["2003", "2002", "NaT", "2001"], "datetime64[D]"),
    ],
)
def test_a_missing_label_is_refused(labels):
    with pytest.raises(ValueError, match="no label in row 2"):
        Groups(X, labels)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Groups(X, [0, 1]), "there are 4 rows"),
        (lambda: Groups([], []), "a row or more"),
        (lambda: Groups(X, [0, 1, 2, 3], count=3), "Row 3 has 3"),
        (lambda: Groups(X, WORDS, count=3), "whole numbers"),
        (lambda: Groups(X, WORDS, repeats=[1, -1, 1, 1]), "Row 1 is -1"),
        (lambda: Groups.from_array(X), r"\(m, N\)"),
        (lambda: Groups.from_counts([[1, 0], [0, np.nan]]), "Document 1 has nan for word 1"),
        (lambda: Groups.from_counts([[0, 0]]), "no word"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_traced_labels_need_a_count_and_report_their_faults():
    with pytest.raises(TypeError, match="count="):
        jax.eval_shape(lambda labels: Groups(X, labels), jnp.zeros(4, int))
    read = jax.jit(lambda labels: (Groups(X, labels, 3).sizes, Groups(X, labels, 3).valid))
    sizes, valid = read(np.array([2, 0, 2, 2]))
    assert sizes.tolist() == [1, 0, 3]
    assert valid
    assert not read(np.array([2, 0, 3, 2]))[1]


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, scipy.sparse.csc_array])
def test_counts_become_one_row_for_each_entry(form):
    groups = Groups.from_counts(form(np.array([[0, 2, 1], [0, 0, 0], [5, 0, 0], [0, 0, 0]])))
    assert (groups.x.tolist(), groups.labels.tolist()) == ([1, 2, 0], [0, 0, 2])
    assert groups.sizes.tolist() == [3, 0, 5, 0]


def test_a_sparse_matrix_is_never_made_dense():
    entries = [1, 2, 4], ([7, 7, 10**6 - 1], [3, 3, 10**6 - 1])
    groups = Groups.from_counts(scipy.sparse.coo_array(entries, shape=(10**6, 10**6)))
    assert (groups.x.tolist(), groups.repeats.tolist()) == ([3, 10**6 - 1], [3, 4])
