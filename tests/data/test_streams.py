from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ucl_dist.data.streams import Stream
from ucl_dist.experiments.loading import load_config
from ucl_dist.runtime.errors import UserError


def stream(preset, sizes, *keys):
    tasks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return Stream(load_config([preset], keys), tasks), np.repeat(range(len(sizes)), sizes)


@pytest.mark.parametrize(
    ("preset", "available", "expected"),
    [
        ("cifar10_seq", [5000] * 10, {5000: 10}),
        ("cifar10_seq_bl", [5000] * 10, {5000: 10}),
        ("cifar10_seq_im", [5000] * 10, {5000: 4, 2500: 6}),
        ("cifar100_seq", [2500] * 20, {2500: 20}),
        ("cifar100_seq_bl", [2500] * 20, {2500: 20}),
        ("cifar100_seq_im", [2500] * 20, {2500: 15, 1200: 5}),
        ("imagenet100_seq", [12_700] * 10, {12_000: 10}),
        ("imagenet100_seq_bl", [12_700] * 10, {12_000: 10}),
        ("imagenet100_seq_im", [12_700] * 10, {12_000: 4, 6000: 6}),
        ("core50_seq", [2400] * 50, {2400: 50}),
    ],
)
def test_task_sizes_are_those_of_the_supplements_tables(preset, available, expected):
    made, task_of = stream(preset, available)
    assert Counter(np.bincount(task_of[made.first_pass()]).tolist()) == expected
    assert made.iterations == 3 * sum(size * count for size, count in expected.items()) // 100


@given(
    st.lists(st.integers(2, 30), min_size=1, max_size=5),
    st.integers(2, 12),
    st.integers(1, 3),
    st.sampled_from(["sequential", "blurred", "iid"]),
)
def test_online_each_image_arrives_once_and_rows_follow_nominal_ends(sizes, batch, repeats, order):
    made, _ = stream(
        "cifar10_seq", sizes, f"stream.batch={batch}", f"stream.repeats={repeats}", f"stream.order={order}"
    )
    iterations = [made.at(iteration) for iteration in range(made.iterations)]
    batches = [iteration.ids for iteration in iterations if iteration.repeat == 0]
    assert sorted(np.concatenate(batches)) == list(range(sum(sizes)))
    assert [iteration.ids.tolist() for iteration in iterations] == [
        ids.tolist() for ids in batches for _ in range(repeats)
    ]
    assert all(len(ids) == batch for ids in batches[:-1])
    assert 2 <= len(batches[-1]) <= batch + 1
    seen = np.cumsum([0, *map(len, batches)])
    for end, nominal in zip(made.ends, np.cumsum(sizes), strict=True):
        assert seen[end // repeats - 1] < nominal <= seen[end // repeats]


@given(st.lists(st.integers(2, 20), min_size=1, max_size=4), st.integers(2, 8), st.integers(1, 3))
def test_offline_each_image_is_seen_once_an_epoch_within_its_task(sizes, batch, epochs):
    made, task_of = stream("cifar10_split", sizes, f"stream.batch={batch}", f"stream.epochs={epochs}")
    iterations = [made.at(iteration) for iteration in range(made.iterations)]
    assert set(np.bincount(np.concatenate([iteration.ids for iteration in iterations]))) == {epochs}
    assert all(set(task_of[iteration.ids]) == {iteration.task} for iteration in iterations)
    assert made.ends == np.cumsum(np.bincount([iteration.task for iteration in iterations])).tolist()


def test_blur_mixes_a_quarter_on_each_side_and_fades():
    made, task_of = stream("cifar10_seq_bl", [5000, 5000])
    later = task_of[made.first_pass()]
    assert not later[:3750].any()
    assert later[6250:].all()
    np.testing.assert_allclose(later[3750:5000].reshape(5, -1).mean(1), [0.095, 0.185, 0.275, 0.365, 0.455], atol=0.08)


def test_order_is_a_function_of_the_seed_and_the_position():
    one, again, other = (stream("cifar10_split", [500, 500], f"seed={seed}")[0] for seed in (1, 1, 2))
    backwards = [again.at(iteration).ids.tolist() for iteration in reversed(range(12))]
    assert [one.at(iteration).ids.tolist() for iteration in range(12)] == backwards[::-1]
    assert one.at(0).ids.tolist() not in (other.at(0).ids.tolist(), one.at(4).ids.tolist())


def test_sorted_classes_are_mixed_within_a_task_unless_the_order_is_temporal():
    assert 35 < (stream("cifar10_seq", [2000])[0].at(0).ids < 1000).sum() < 65
    assert stream("core50_seq", [300, 300])[0].first_pass().tolist() == list(range(600))


def test_an_iid_stream_has_every_task_in_its_first_batch():
    made, task_of = stream("cifar10_seq", [500] * 5, "stream.order=iid")
    assert len(set(task_of[made.at(0).ids])) == 5


def test_impossible_streams_are_refused():
    with pytest.raises(UserError, match="names task 4, and the last is 2"):
        stream("cifar10_seq_im", [9, 9, 9])
    with pytest.raises(UserError, match="Task 1 has one training image"):
        stream("cifar10_split", [9, 1])
