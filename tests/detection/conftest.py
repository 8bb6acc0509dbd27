from copy import deepcopy

import pytest

import nopad


@pytest.fixture(params=["Python", "Detector"])
def make_detector(request, device, tmp_path):
    """Return a factory that converts a torchvision model to nopad's module or `Detector`."""

    def make_detector(torchvision_model, size_divisible=1):
        model = nopad.from_torchvision(deepcopy(torchvision_model).to(device), size_divisible)
        if request.param == "Detector":
            nopad.save(model, tmp_path / "model.safetensors")
            model = nopad.Detector(tmp_path / "model.safetensors", device=device)
        return lambda images: model([image.to(device) for image in images])

    return make_detector
