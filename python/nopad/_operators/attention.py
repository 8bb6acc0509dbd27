"""Attention on `TokenBatch` inputs, which concatenate the tokens of all images without padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nopad._batches.token_batch import TokenBatch


def attention(
    query: TokenBatch,
    key: TokenBatch,
    value: TokenBatch,
    heads: int,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> TokenBatch:
    """Compute multi-head attention within each image. All batches are [tokens, channels].

    `bias` [1 or images, 1 or heads, queries, keys] is added to the scores. With a bias, all images
    must have equal query and key counts. The output is zero for a query with no keys to attend to.
    """
    _check_token_batches("attention", query=query, key=key, value=value)
    if key.offsets != value.offsets:
        raise ValueError(
            f"attention: key and value must have the same offsets, got {key} and {value}"
        )
    inputs = (query.values, key.values, value.values, query.offsets, key.offsets)
    return query.with_values(torch.ops.nopad.attention(*inputs, heads, scale, bias, [], dropout))


def deformable_attention(
    value: TokenBatch,
    level_sizes: Sequence[Sequence[tuple[int, int]]],
    locations: TokenBatch,
    weights: TokenBatch,
    points: Sequence[int] | None = None,
) -> TokenBatch:
    """Return, for each query, the weighted sum of bilinear samples of its image's feature levels.

    `value` [tokens, channels] is ordered by image, then level, and `level_sizes[image][level]` is
    (height, width). `locations` [queries, heads, levels, points, 2] are x and y, normalized to
    [0, 1], and `weights` is [queries, heads, levels, points]. If `points` lists each level's number
    of points, one dimension of size sum(points) replaces the levels and points dimensions.
    """
    op = "deformable_attention"
    _check_token_batches(op, value=value, locations=locations, weights=weights)
    if locations.offsets != weights.offsets:
        raise ValueError(
            f"{op}: locations and weights must have the same offsets, got {locations} and {weights}"
        )
    location_values, weight_values = locations.values, weights.values
    if points is None:
        shape = location_values.shape
        if len(shape) != 5 or weight_values.shape != shape[:4]:
            raise ValueError(
                f"{op}: locations and weights must be [queries, heads, levels, points, 2] and "
                f"[queries, heads, levels, points], got {shape} and {weight_values.shape}"
            )
        points = [shape[3]] * shape[2]
        location_values, weight_values = location_values.flatten(2, 3), weight_values.flatten(2, 3)
    offsets = value.offsets
    expected = [(len(points), offsets[i + 1] - offsets[i]) for i in range(len(offsets) - 1)]
    actual = [(len(sizes), sum([h * w for h, w in sizes])) for sizes in level_sizes]
    if actual != expected:
        raise ValueError(
            f"{op}: level_sizes must have (levels, tokens) of {expected} per image, got {actual}"
        )
    flat_sizes = [length for sizes in level_sizes for size in sizes for length in size]
    return locations.with_values(
        torch.ops.nopad.deformable_attention(
            value.values, location_values, weight_values, flat_sizes, locations.offsets, points
        )
    )


def _check_token_batches(op: str, **batches: object) -> None:
    for name, batch in batches.items():
        if not isinstance(batch, TokenBatch):
            raise TypeError(f"{op}: {name} must be a TokenBatch, got {type(batch).__name__}")
