import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from offab.kernels import hashing
from offab.kernels.ragged import find_first_duplicate, locate_items, union_pools
from offab.storage.files import Directory, to_safe_name
from offab.storage.partitioning import BUCKET_COUNT, plan_shards
from offab.storage.spill import concat_tables, read_spill, write_spill

INT64 = st.integers(-(2**63), 2**63 - 1)


@given(st.lists(INT64 | st.sampled_from([0, -(2**63), 2**63 - 1]), min_size=1))
def test_an_integer_and_its_text_are_one_id(numbers):
    assert hashing.encode_ids(pa.array(list(map(str, numbers)))).tolist() == numbers


@given(st.sets(st.text() | st.from_regex(r"[-+ 0]{0,2}[0-9]{1,22}", fullmatch=True)))
def test_different_texts_are_different_ids(texts):
    texts |= {"007", "7", "NA", "-0", "0", "+7", "7.0", "-1", str(2**64 - 1), str(2**63), "여행"}
    array = pa.array(["skipped", *texts]).slice(1)
    assert len(set(hashing.encode_ids(array))) == len(texts)


def test_unsigned_ids_keep_every_digit():
    numbers = [2**64 - 1, 2**64 - 2, 5]
    as_text = hashing.encode_ids(pa.array(list(map(str, numbers))))
    assert hashing.encode_ids(pa.array(numbers, pa.uint64())).tolist() == as_text.tolist()


@given(st.lists(st.tuples(st.integers(0, BUCKET_COUNT - 1), st.integers(1, 3_000_000)), min_size=1))
def test_shards_hold_every_row_once_and_none_is_empty(bucket_sizes):
    rows = [0] * BUCKET_COUNT
    for bucket, count in bucket_sizes:
        rows[bucket] += count
    sizes = [sum(rows[first:stop]) for first, stop in plan_shards(rows)]
    assert sum(sizes) == sum(rows)
    assert min(sizes) > 0


def test_a_spill_returns_a_range_of_buckets_and_the_shared_rows(tmp_path):
    rng, directory = np.random.default_rng(0), Directory(str(tmp_path))
    buckets = rng.integers(BUCKET_COUNT + 1, size=300_000).astype(np.uint16)
    narrow, wide = np.arange(200_000, dtype=np.int32), np.arange(200_000, 300_000)
    chunks = [(pa.table({"row": rows}), buckets[rows]) for rows in (narrow, wide)]
    files = write_spill(directory, "rows", chunks, [(0, 5_000), (5_000, BUCKET_COUNT)])
    for first, stop in [(0, 5_000), (17, 18), (4_000, BUCKET_COUNT)]:
        actual_rows = concat_tables(read_spill(directory, files, (first, stop)))["row"].to_numpy()
        is_expected = ((buckets >= first) & (buckets < stop)) | (buckets == hashing.SHARED_BUCKET)
        np.testing.assert_array_equal(np.sort(actual_rows), np.flatnonzero(is_expected))


POOLS = st.lists(st.lists(st.integers(-5, 30) | INT64, unique=True), min_size=1, max_size=4)


def to_ragged(pools):
    items = [item for pool in pools for item in pool]
    return np.cumsum([0, *map(len, pools)]), np.array(items, np.int64)


@given(POOLS, POOLS, st.data())
def test_joins_agree_with_lists(groups, pools, data):
    pool_indices = [data.draw(st.integers(-1, len(pools) - 1)) for _ in groups]
    matched_pools = [pools[pool] if pool >= 0 else [] for pool in pool_indices]
    offsets, items = to_ragged(pools)
    assert find_first_duplicate(offsets, items) == -1
    assert locate_items(*to_ragged(groups), np.array(pool_indices), offsets, items).tolist() == [
        offsets[pool] + pool_items.index(item) if item in pool_items else -1
        for group, pool, pool_items in zip(groups, pool_indices, matched_pools, strict=True)
        for item in group
    ]
    unions = [
        list(dict.fromkeys(group + pool_items))
        for group, pool_items in zip(groups, matched_pools, strict=True)
    ]
    merged = union_pools(*to_ragged(groups), np.array(pool_indices), offsets, items)
    assert [part.tolist() for part in merged] == [part.tolist() for part in to_ragged(unions)]


@given(st.sets(st.text() | st.sampled_from(["..", "a/b", "A", "a", "a.b"])))
def test_safe_names_are_distinct_and_inside_their_directory(texts):
    names = {to_safe_name(text).lower() for text in texts}
    assert len(names) == len(texts)
    assert not any("/" in name or name.startswith(".") for name in names)


@given(st.lists(st.text("ab01-", max_size=3), max_size=30))
def test_an_ids_code_does_not_depend_on_its_neighbours(texts):
    assert hashing.encode_ids(pa.array(texts, pa.string())).tolist() == list(
        map(hashing.encode_id, texts)
    )
