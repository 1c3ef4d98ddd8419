"""Selects a pool's highest scores, with few unpredictable branches."""

import numpy as np

from offab.kernels.jit import inline_kernel, kernel
from offab.kernels.simd import (
    WIDTH,
    clip_below,
    count_set_bits,
    count_vectors,
    find_lowest_set_bit,
    load,
    mask_at_least,
    mask_less,
    store,
)


@inline_kernel
def find_top_k(scores: np.ndarray, size: int, top_items: np.ndarray, top_scores: np.ndarray) -> int:
    """Fill `top_items` and `top_scores` in descending order of score, and return their count.

    k is `len(top_items)`. `scores` holds `size` items, and is padded to whole vectors with -inf,
    which is never selected. `top_scores` is also scratch space, and needs at least WIDTH elements.
    """
    vector_count, count = count_vectors(size), 0
    threshold = _find_threshold(scores, vector_count, len(top_items), top_scores)
    for vector_index in range(vector_count):
        mask = mask_at_least(load(scores, vector_index), threshold)
        while mask:
            item = vector_index * WIDTH + find_lowest_set_bit(mask)
            mask &= mask - 1
            score = scores[np.uint64(item)]
            if count == len(top_items) and score <= top_scores[count - 1]:
                continue
            insert_index = 0
            for rank in range(count):
                insert_index += top_scores[rank] >= score
            count = min(count + 1, len(top_items))
            for rank in range(count - 1, 0, -1):
                target, source = np.uint64(rank), np.uint64(rank - (rank > insert_index))
                top_items[target], top_scores[target] = top_items[source], top_scores[source]
            top_items[insert_index], top_scores[insert_index] = item, score
    return count


@inline_kernel
def _find_threshold(scores: np.ndarray, vector_count: int, k: int, scratch: np.ndarray) -> float:
    """Return a lower bound on the k-th highest score: the k-th highest of the lanes' maxima."""
    lane_maxima, min_finite = load(scores, 0), np.finfo(np.float64).min
    if k > WIDTH:
        return min_finite
    for vector_index in range(1, vector_count):
        lane_maxima = clip_below(load(scores, vector_index), lane_maxima)
    store(scratch, 0, lane_maxima)
    mask = 0
    for lane in range(WIDTH):
        mask |= (count_set_bits(mask_less(scratch[lane], lane_maxima)) < k) << lane
    threshold = np.inf
    while mask:
        threshold = min(threshold, scratch[find_lowest_set_bit(mask)])
        mask &= mask - 1
    return max(threshold, min_finite)


@kernel
def update_top_k_heaps(
    scores: np.ndarray, first_item: int, top_scores: np.ndarray, top_items: np.ndarray
) -> None:
    """Merge each row of `scores` into that row's running top k.

    Column j of `scores` is the item `first_item + j`. Each row of `top_scores` is a min-heap of
    size k, initially all -inf, and `top_items` holds the corresponding items.
    """
    for row in range(len(scores)):
        heap, heap_items, row_scores = top_scores[row], top_items[row], scores[row]
        for item in range(len(row_scores)):
            if row_scores[item] > heap[0]:
                node = 0
                while 2 * node + 1 < len(heap):
                    child = 2 * node + 1
                    if child + 1 < len(heap) and heap[child + 1] < heap[child]:
                        child += 1
                    if heap[child] >= row_scores[item]:
                        break
                    heap[node], heap_items[node], node = heap[child], heap_items[child], child
                heap[node], heap_items[node] = row_scores[item], first_item + item
