"""The ROI operators on random sizes, boxes and dtypes, compared with torchvision on each image."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roi_inputs import FLOAT_DTYPES, ROI_OPERATORS, RoiCase, make_random_boxes, roi_cases
from threads import run_with_threads

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("name", ROI_OPERATORS)]


@given(data=st.data(), dtype=st.sampled_from(FLOAT_DTYPES), transpose_grad=st.booleans())
def test_roi_output_and_gradients_match_torchvision(device, name, data, dtype, transpose_grad):
    case = data.draw(roi_cases(name))
    if name == "ps_roi_pool":
        # torchvision's gradient is wrong at the right and bottom edges; gradcheck covers those.
        scale = case.options["spatial_scale"]
        for image, boxes in zip(case.images, case.boxes, strict=True):
            boxes.clamp_(max=(torch.tensor(image.shape[:0:-1]).repeat(2) - 3) / scale)
    images = [image.to(dtype).requires_grad_() for image in case.images]
    opmath_dtype = torch.promote_types(dtype, torch.float32)
    reference_images = [image.detach().to(opmath_dtype).requires_grad_() for image in images]

    actual, expected = case.run_nopad(images, device).cpu(), case.run_torchvision(reference_images)
    torch.testing.assert_close(actual, expected.to(dtype))

    grad_output = torch.randn(actual.shape).to(dtype)
    if transpose_grad:
        grad_output = grad_output.mT.contiguous().mT
    actual_gradients = torch.autograd.grad(actual, images, grad_output)
    expected_gradients = torch.autograd.grad(
        expected, reference_images, grad_output.to(opmath_dtype)
    )
    torch.testing.assert_close(actual_gradients, [grad.to(dtype) for grad in expected_gradients])


@given(data=st.data())
def test_roi_output_is_bitwise_batch_invariant(device, name, data):
    case = data.draw(roi_cases(name))
    unbatched = [
        RoiCase(name, [image], [boxes], case.options).run_nopad([image], device)
        for image, boxes in zip(case.images, case.boxes, strict=True)
    ]
    assert torch.equal(case.run_nopad(case.images, device), torch.cat(unbatched))
    torch.testing.assert_close(torch.cat(unbatched).cpu(), case.run_torchvision(case.images))


def make_gradcheck_case(name):
    images = [torch.randn(4, *size, dtype=torch.float64) for size in ((5, 3), (2, 2), (3, 6))]
    boxes = [
        make_random_boxes(3, 5, 3),
        torch.empty(0, 4),
        torch.tensor([[0.0, 0, 6, 3], [1, 0, 9, 9]]),
    ]
    return RoiCase(name, [x.requires_grad_() for x in images], boxes, {"output_size": 2})


def test_roi_passes_gradcheck(device, name):
    case = make_gradcheck_case(name)
    assert torch.autograd.gradcheck(lambda *images: case.run_nopad(images, device), case.images)


def test_roi_passes_gradgradcheck_except_roi_pool_which_raises(device, name):
    case = make_gradcheck_case(name)

    def run_gradgradcheck():
        return torch.autograd.gradgradcheck(lambda *x: case.run_nopad(x, device), case.images)

    if name == "roi_pool":
        with pytest.raises(RuntimeError, match="derivative for nopad::roi_pool_backward is not"):
            run_gradgradcheck()
    else:
        assert run_gradgradcheck()


def test_roi_gradient_is_bitwise_invariant_to_thread_count(device, name):
    images = [torch.randn(36, 50, 70, requires_grad=True)]
    case = RoiCase(name, images, [make_random_boxes(300, 50, 70)], {"output_size": 3})
    grad_output = torch.randn_like(case.run_nopad(images, device))

    def compute_gradient():
        return torch.autograd.grad(case.run_nopad(images, device), images, grad_output)[0]

    gradients = [run_with_threads(count, compute_gradient) for count in (1, 2, 5)]
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
