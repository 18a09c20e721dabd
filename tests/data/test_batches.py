import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crisp_jax.data.buckets import plan_buckets
from crisp_jax.data.collate import coarse_size
from crisp_jax.data.pipeline import epoch_batches, feed, full_batches, steps_per_epoch

SHAPES = st.lists(st.tuples(*[st.integers(1, 60)] * 3), min_size=1, max_size=40)


@given(shapes=SHAPES, batch_size=st.integers(1, 5), most=st.integers(1, 4))
def test_each_epoch_has_every_example_once_in_a_shape_that_holds_it(shapes, batch_size, most):
    buckets = plan_buckets(shapes, max_buckets=most, batch_size=batch_size)
    steps = steps_per_epoch(buckets, batch_size)
    batches = epoch_batches(buckets, batch_size=batch_size, seed=1)
    assert len(buckets) <= most
    assert steps == -(-len(shapes) // batch_size)
    for epoch in range(2):
        seen = []
        for chosen, shape in (batches[epoch * steps + i] for i in range(steps)):
            seen += [i for i in chosen if i is not None]
            assert all(i is None or all(map(int.__le__, shapes[i], shape)) for i in chosen)
        assert sorted(seen) == list(range(len(shapes)))


def test_buckets_part_short_examples_from_long_ones():
    buckets = plan_buckets([(10, 2, 5), (200, 2, 50)] * 8, max_buckets=4, batch_size=4)
    assert [bucket.shape for bucket in buckets] == [(10, 2, 5), (200, 2, 50)]


@pytest.mark.parametrize(("multiple", "rows"), [(1, 3), (4, 4), (8, 8), (32, 8)])
def test_a_few_odd_examples_get_a_small_batch_that_still_covers_the_mesh(multiple, rows):
    buckets = plan_buckets([(10, 2, 5)] * 16 + [(90, 2, 5)] * 3, max_buckets=2, batch_size=8)
    batches = epoch_batches(buckets, batch_size=8, seed=0, multiple=multiple)
    sizes = {(len(batches[i][0]), batches[i][1][0]) for i in range(3)}
    assert sizes == {(8, 10), (rows, 90)}


def stream(runtime, seed, start, count):
    batches = feed(full_batches(range(10), batch_size=4, seed=seed), np.array, start, runtime)
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def test_a_stream_depends_on_its_seed_and_resumes_at_any_step(runtime):
    whole = stream(runtime, 0, 0, 5)
    assert collections.Counter(sum(whole, [])) == dict.fromkeys(range(10), 2)
    assert sum(whole, [])[:10] != sum(whole, [])[10:]
    assert stream(runtime, 0, 3, 2) == whole[3:]
    assert stream(runtime, 1, 0, 5) != whole


@pytest.mark.parametrize("length", [1, 8, 65, 1000, 4097])
def test_coarse_sizes_waste_at_most_a_quarter(length):
    assert length <= coarse_size(length) <= max(1.25 * length, length + 7)
