"""Axis-aligned and rotated non-maximum suppression."""

from itertools import accumulate
from math import inf, nan

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from nopad import BoxBatch, ops
from roi_inputs import seeds

pytestmark = pytest.mark.kernels

SQUARE_BOX = (0, 0, 10, 10)


@pytest.fixture
def run_nms(device):
    """Return a function that runs NMS on lists. By default, scores descend with the index."""

    def run(boxes, threshold=0.5, scores=None, groups=None, dtype=torch.float32):
        boxes = torch.tensor(boxes, dtype=dtype, device=device).reshape(-1, 4)
        scores = torch.tensor(scores or range(len(boxes), 0, -1), dtype=dtype, device=device)
        if groups is None:
            return ops.nms(boxes, scores, threshold).tolist()
        idxs = torch.tensor(groups, device=device)
        return ops.batched_nms(boxes, scores, idxs, threshold).tolist()

    return run


def make_clustered_boxes(count, cluster_count=20):
    centers = torch.rand(cluster_count, 2)[torch.randint(cluster_count, (count,))] * 800
    top_left = centers + torch.randn(count, 2) * 6
    return torch.cat([top_left, top_left + 30 + torch.rand(count, 2) * 30], dim=1)


def run_reference_nms(boxes, scores, groups, threshold):
    """Run torchvision's NMS per group, and sort by descending score, then ascending index."""
    keep = []
    for group in groups.unique():
        rows = (groups == group).nonzero()[:, 0]
        keep += rows[torchvision.ops.nms(boxes[rows], scores[rows], threshold)].tolist()
    score_list = scores.tolist()
    return sorted(keep, key=lambda row: (-score_list[row], row))


@pytest.mark.parametrize(
    ("dtype", "suppressed_widths"), [(torch.float32, [1, 2, 3, 4, 6, 8]), (torch.float64, [])]
)
def test_nms_compares_iou_with_threshold_in_double(run_nms, dtype, suppressed_widths):
    # The exact IoU equals the threshold, width / 10, so rounding decides the result.
    actual = [
        width
        for width in range(1, 10)
        if run_nms([(0, 0, 10, 1), (0, 0, width, 1)], width / 10, dtype=dtype) == [0]
    ]
    assert actual == suppressed_widths


@pytest.mark.parametrize(
    ("scores", "expected_index"),
    [
        ([1, 1], 0),
        ([-0.0, 0.0], 0),
        ([0.0, -0.0], 0),
        ([inf, nan], 1),
        ([inf, -nan], 1),
        ([-2, -1], 1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_ranks_nan_highest_and_breaks_ties_by_index(run_nms, scores, expected_index, dtype):
    assert run_nms([SQUARE_BOX] * 2, scores=scores, dtype=dtype) == [expected_index]


@pytest.mark.parametrize(
    "box",
    [(5, 5, 5, 5), (9, 9, 1, 1), (9, 1, 1, 9), (0, 0, inf, inf), (0, 0, nan, 10), (nan, 0, 10, 10)],
)
def test_nms_degenerate_box_is_kept_and_suppresses_nothing(run_nms, box):
    assert run_nms([box, box, SQUARE_BOX, box], 0.1) == [0, 1, 2, 3]


def test_nms_accepts_only_thresholds_from_0_to_1(run_nms):
    assert run_nms([SQUARE_BOX, (10, 0, 20, 10), (9.9, 0, 10, 1)], 0) == [0, 1]
    assert run_nms([SQUARE_BOX] * 2, 1) == [0, 1]
    for threshold in (-0.1, 1.1, nan):
        with pytest.raises(ValueError, match="iou_threshold must be from 0 to 1"):
            run_nms([SQUARE_BOX], threshold)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nms_computes_half_precision_iou_in_float32(run_nms, device, dtype):
    boxes = [(0, 0, 3520, 3520)] * 2  # The area overflows float16.
    assert run_nms(boxes, dtype=dtype) == [0]
    with torch.autocast(device.type, dtype):
        assert run_nms(boxes, groups=[18, 18], dtype=dtype) == [0]


def test_nms_without_boxes_returns_empty_result(run_nms):
    assert run_nms([]) == run_nms([], groups=[]) == []


def test_batched_nms_compares_group_ids_exactly(run_nms):
    """torchvision instead offsets each group's coordinates, which can merge or split groups."""
    assert run_nms([SQUARE_BOX, (-11, -11, -1, -1)], groups=[0, 1]) == [0, 1]
    for non_finite_box in ((0, 0, nan, 1), (0, 0, inf, 1)):
        assert run_nms([SQUARE_BOX, SQUARE_BOX, non_finite_box], groups=[1, 1, 0]) == [0, 2]
    for groups in ([10**6] * 2, [-(2**62)] * 2, [0.0, -0.0]):
        assert run_nms([(0, 0, 0.1, 0.1)] * 2, groups=groups) == [0]
    for groups in ([0, 2**32], [0.25, 0.5]):
        assert run_nms([SQUARE_BOX] * 2, groups=groups) == [0, 1]


@pytest.mark.parametrize("count", [1000, 1001, 5000])
def test_batched_nms_breaks_ties_across_groups_by_index(run_nms, count):
    groups = list(range(count, 0, -1))
    assert run_nms([SQUARE_BOX] * count, scores=[1] * count, groups=groups) == list(range(count))


@pytest.mark.parametrize(
    ("count", "group_count"), [(1000, 5), (1000, 91), (1000, 1203), (3000, 1), (20000, 2000)]
)
def test_batched_nms_matches_torchvision_per_group(device, count, group_count):
    boxes = make_clustered_boxes(count, cluster_count=count // group_count // 10 + 1)
    scores = torch.rand(count)
    groups = torch.randint(group_count, (count,))
    actual = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.6)
    assert actual.tolist() == run_reference_nms(boxes, scores, groups, 0.6)


@given(
    seed=seeds,
    counts=st.lists(st.sampled_from([0, 1, 2, 33, 256, 257, 700]), max_size=4),
    group_count=st.sampled_from([None, 1, 3, 50]),
    threshold=st.sampled_from([0, 0.3, 0.7, 0.9]),
    limit=st.sampled_from([None, 0, 1, 17, 300]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_segmented_nms_matches_torchvision_per_image(
    device, seed, counts, group_count, threshold, limit, dtype
):
    torch.manual_seed(seed)
    boxes = BoxBatch.from_list(make_clustered_boxes(count).to(dtype) for count in counts)
    # The scores are non-contiguous and contain ties.
    scores = torch.randint(-50, 50, (sum(counts), 2)).to(boxes.dtype)[:, 0]
    groups = torch.randint(group_count or 1, (sum(counts),))
    idxs = groups.to(device) if group_count else None
    keep = ops.segmented_nms(boxes.to(device), scores.to(device), threshold, idxs=idxs, limit=limit)
    actual = [(rows - offset).tolist() for rows, offset in zip(keep, boxes.offsets, strict=False)]
    images = zip(boxes, scores.split(counts), groups.split(counts), strict=True)
    assert actual == [run_reference_nms(*image, threshold)[:limit] for image in images]


@pytest.mark.parametrize("duplicate_count", [15, 16, 17, 500])
def test_segmented_nms_returns_limit_boxes_when_top_scores_are_duplicates(device, duplicate_count):
    boxes = torch.tensor([SQUARE_BOX] * duplicate_count + [(20, 20, 30, 30)], dtype=torch.float32)
    batch = BoxBatch.from_list([boxes[-2:], boxes]).to(device)
    scores = -torch.arange(duplicate_count + 3.0, device=device)
    actual = ops.segmented_nms(batch, scores, 0.5, limit=2)
    assert [rows.tolist() for rows in actual] == [[0, 1], [2, duplicate_count + 2]]


def test_nms_error_mentions_invalid_argument(device):
    boxes, scores = torch.ones(2, 4, device=device), torch.ones(2, device=device)
    with pytest.raises(ValueError, match=r"boxes must be \[boxes, 4\], got \[2, 3\]"):
        ops.nms(boxes[:, :3], scores, 0.5)
    with pytest.raises(ValueError, match=r"scores must have shape \[2\], got \[1\]"):
        ops.nms(boxes, scores[:1], 0.5)
    with pytest.raises(ValueError, match=r"scores must have shape \[2\], got \[2, 1\]"):
        ops.nms(boxes, scores[:, None], 0.5)
    with pytest.raises(ValueError, match=r"idxs must have shape \[2\], got \[1\]"):
        ops.batched_nms(boxes, scores, scores[:1], 0.5)
    with pytest.raises(ValueError, match="scores is on device meta"):
        ops.nms(boxes, scores.to("meta"), 0.5)
    with pytest.raises(TypeError, match="boxes must have dtype"):
        ops.nms(boxes.long(), scores, 0.5)


def compute_pairwise_probiou(boxes):
    """Return 1 minus the Hellinger distance between Gaussians with the boxes' moments."""
    centers, sizes, angles = boxes.double().split(2, 1)
    cos, sin = angles.cos(), angles.sin()
    rotations = torch.cat([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    covariances = rotations @ (sizes**2 / 12).diag_embed() @ rotations.mT
    mean_covariances = (covariances[:, None] + covariances) / 2
    deltas = (centers[:, None] - centers)[..., None]
    log_dets = covariances.logdet()
    bhattacharyya = (deltas.mT @ mean_covariances.inverse() @ deltas)[..., 0, 0] / 8
    bhattacharyya += mean_covariances.logdet() / 2 - (log_dets[:, None] + log_dets) / 4
    return 1 - (1 - (-bhattacharyya).exp()).clamp(min=0).sqrt()


@given(seed=seeds, counts=st.lists(st.integers(0, 90), min_size=1, max_size=3))
def test_rotated_fast_nms_matches_pairwise_probiou_reference(device, seed, counts):
    torch.manual_seed(seed)
    boxes = torch.rand(sum(counts), 5) * torch.tensor([60, 60, 40, 15, 7]) + 2
    labels, candidates = torch.randint(2, [len(boxes)]), torch.rand(len(boxes)) < 0.8
    groups = 2 * torch.repeat_interleave(torch.tensor(counts)) + labels
    overlaps = (compute_pairwise_probiou(boxes) > 0.3) & (groups[:, None] == groups) & candidates
    actual = torch.ops.nopad.rotated_fast_nms(
        boxes.to(device), labels.to(device), candidates.to(device), [0, *accumulate(counts)], 0.3
    )
    assert actual.cpu().equal(candidates & ~overlaps.tril(-1).any(1))
