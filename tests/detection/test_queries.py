"""Compares the query-based (DETR-style) detectors with transformers at a batch size of 1."""

import sys
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torchvision.ops import box_convert
from transformers.models.detr.modeling_detr import DetrEncoder

import nopad
from losses import move_to_device
from models import assert_same_detections, make_random_targets
from query_models import (
    ARCHITECTURES,
    CLASS_COUNT,
    detect_with_transformers,
    make_processor,
    make_smooth_images,
    make_transformers_model,
)
from threads import run_with_threads

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:transformers scrambles")

SIZES = [(97, 131), (150, 83), (61, 61), (41, 200)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_detections_match_transformers(device, architecture, tmp_path):
    hf_model = make_transformers_model(architecture)
    processor = make_processor(architecture)
    images = make_smooth_images(SIZES)
    expected = detect_with_transformers(hf_model, processor, images)
    model = nopad.from_transformers(hf_model, processor)
    nopad.save(model, model_path := tmp_path / "model.safetensors")
    loaded = nopad.load(model_path).eval()
    torch.testing.assert_close(loaded.state_dict(), hf_model.state_dict(), rtol=0, atol=0)
    assert [(k, v.requires_grad) for k, v in loaded.named_parameters()] == [
        (k, v.requires_grad) for k, v in hf_model.named_parameters()
    ]
    for detect in (model.to(device), loaded.to(device), nopad.Detector(model_path, device=device)):
        assert_same_detections(detect(move_to_device(images, device)), expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_aspect_ratio_resize_is_bitwise_invariant_to_batch_and_threads(architecture):
    hf_model = make_transformers_model(architecture)
    processor = make_processor(architecture)
    images = make_smooth_images(SIZES[:3])
    model = nopad.from_transformers(hf_model, processor, min_size=96, max_size=192)
    if architecture == "rf_detr":  # Height and width are multiples of 16.
        sizes = [(96, 128), (176, 96)]
    elif architecture.startswith(("rt_detr", "d_fine")):  # Height and width are multiples of 32.
        sizes = [(96, 128), (160, 96)]
    else:
        sizes = [(96, 129), (173, 96)]
    expected = detect_with_transformers(hf_model, processor, images, [*sizes, (96, 96)])
    detector = nopad.Detector(model)
    assert_same_detections(model(images), expected)
    assert_same_detections(batched := detector(images), expected)
    unbatched = run_with_threads(1, lambda: [detector([image])[0] for image in images])
    reversed_order = run_with_threads(3, lambda: detector(images[::-1])[::-1])
    torch.testing.assert_close([unbatched, reversed_order], [batched] * 2, rtol=0, atol=0)


def attend_with_float64_mask(attend, *qkv, attn_mask, **options):
    return attend(*qkv, None if attn_mask is None else attn_mask.double(), **options)


def call_with_contiguous_input(encoder, inputs_embeds, **kwargs):
    return encoder.forward(inputs_embeds.contiguous(), **kwargs)


@pytest.fixture
def float64_by_default(monkeypatch):
    """Run transformers in float64, with a contiguous encoder input so that dropout masks match."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(DetrEncoder, "__call__", call_with_contiguous_input)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def make_transformers_labels(targets, size):
    scale = torch.tensor(size[::-1] * 2)
    return [
        {
            "class_labels": target["labels"],
            "boxes": box_convert(target["boxes"] / scale, "xyxy", "cxcywh"),
        }
        for target in targets
    ]


@pytest.mark.parametrize(
    ("architecture", "box_counts"),
    [(architecture, (3, 0, 1)) for architecture in ARCHITECTURES]
    + [(architecture, (0, 0)) for architecture in ("detr", "d_fine", "rf_detr")],
)
def test_losses_and_gradients_match_transformers(
    architecture, box_counts, float64_by_default, monkeypatch
):
    """Dropout and denoising get the same random numbers, because their call order is equal."""
    size = (96, 96) if architecture == "rf_detr" else (96, 128)
    dropout = 0.0 if architecture == "rf_detr" else 0.1
    hf_model = make_transformers_model(architecture, dropout=dropout).double().train()
    reference = deepcopy(hf_model)
    if architecture == "table":  # Dropout masks depend on the memory format.
        reference.model.input_projection.to(memory_format=torch.channels_last)
    if architecture.startswith(("rt_detr", "d_fine")):
        # Fused attention gives wrong results for float64 inputs with a float32 mask.
        monkeypatch.setattr(
            F,
            "scaled_dot_product_attention",
            partial(attend_with_float64_mask, F.scaled_dot_product_attention),
        )
    processor = make_processor(architecture, dict(zip(("height", "width"), size, strict=True)))
    processor.do_normalize = False
    images = [torch.rand(3, *size, dtype=torch.float64) for _ in box_counts]
    targets = make_random_targets(images, box_counts)
    model = nopad.from_transformers(hf_model, processor)
    torch.manual_seed(1)
    total_loss = sum(model(images, targets).values())
    torch.manual_seed(1)
    expected = reference(torch.stack(images), labels=make_transformers_labels(targets, size)).loss
    torch.testing.assert_close(total_loss, expected, rtol=1e-9, atol=0)
    (total_loss + expected).backward()
    gradients = [
        {
            name: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            for name, tensor in module.named_parameters()
        }
        for module in (hf_model, reference)
    ]
    assert sum(tensor.any() for tensor in gradients[1].values()) > 50
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(hf_model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("architecture", ["detr", "rt_detr_v2", "d_fine", "rf_detr"])
def test_trained_transformers_model_round_trips_through_save_pretrained(architecture, tmp_path):
    hf_model = make_transformers_model(architecture)
    processor = make_processor(architecture)
    images = make_smooth_images(SIZES[:2])
    model = nopad.from_transformers(hf_model, processor).train()
    initial_state = deepcopy(hf_model.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        targets = make_random_targets([image.float() for image in images], box_counts=(2, 1))
        losses, detections = model(images, targets, return_both=True)
    assert [len(result["boxes"]) for result in detections] == [12, 12]
    sum(losses.values()).backward()
    torch.optim.AdamW(model.parameters()).step()
    trained_state = hf_model.state_dict()
    assert (
        sum(not torch.equal(trained_state[key], initial_state[key]) for key in trained_state) > 50
    )
    for component in (model.eval().source, processor):
        component.save_pretrained(tmp_path)
    expected = detect_with_transformers(
        hf.AutoModelForObjectDetection.from_pretrained(tmp_path), processor, images
    )
    assert_same_detections(model(images), expected)
    assert_same_detections(nopad.Detector(tmp_path)(images), expected)


@pytest.mark.parametrize("architecture", ["detr", "deformable", "rt_detr"])
def test_single_pixel_and_thin_images_match_transformers(architecture):
    hf_model = make_transformers_model(architecture)
    processor = make_processor(architecture)
    images = make_smooth_images([(1, 1), (2, 150)])
    model = nopad.from_transformers(hf_model, processor)
    processor.input_data_format = "channels_first"
    assert_same_detections(
        nopad.Detector(model)(images), detect_with_transformers(hf_model, processor, images)
    )
    thin_images = make_smooth_images([(1, 3000)])  # transformers resizes this to height 0.
    assert_same_detections(nopad.Detector(model)(thin_images), model(thin_images))
    assert model([]) == []


@pytest.mark.parametrize("architecture", ["deformable_two_stage", "rt_detr", "rf_detr"])
def test_too_few_tokens_error_mentions_min_size(architecture):
    hf_model = make_transformers_model(architecture, num_queries=40)
    hf_model.config.two_stage_num_proposals = 40
    model = nopad.from_transformers(
        hf_model, make_processor(architecture), min_size=32, max_size=32
    )
    for detect in (model, nopad.Detector(model)):
        with pytest.raises(ValueError, match=r"only \d+ tokens .* 40 queries .* raise min_size"):
            detect(make_smooth_images([(50, 50)]))


def test_detector_options_apply_to_detr_style_model():
    hf_model = make_transformers_model("rt_detr")
    processor = make_processor("rt_detr")
    images = make_smooth_images(SIZES[:1])
    model = nopad.from_transformers(hf_model, processor)
    (unfiltered,) = model(images)
    model.score_threshold = unfiltered["scores"][4:6].mean().item()
    assert_same_detections(
        nopad.Detector(model)(images), [{key: tensor[:5] for key, tensor in unfiltered.items()}]
    )
    expected = detect_with_transformers(hf_model, processor, images, [(128, 160)])
    assert_same_detections(nopad.Detector(model, min_size=128, score_threshold=0)(images), expected)
    (bfloat16_result,) = nopad.Detector(model, dtype=torch.bfloat16, score_threshold=0)(images)
    torch.testing.assert_close(bfloat16_result["scores"], unfiltered["scores"], rtol=0, atol=0.05)
    with pytest.raises(ValueError, match="has no NMS"):
        nopad.Detector(model, nms_threshold=0.5)
    with pytest.raises(
        ValueError, match=rf"labels must be in \[0, {CLASS_COUNT - 1}\], got {CLASS_COUNT}"
    ):
        model.train()(
            images,
            [{"boxes": torch.tensor([[1.0, 1, 9, 9]]), "labels": torch.tensor([CLASS_COUNT])}],
        )


def test_rf_detr_window_partition_is_corrected_with_warning():
    with pytest.warns(UserWarning, match="transformers scrambles RF-DETR's windows"):
        model = nopad.from_transformers(
            make_transformers_model("rf_detr"), make_processor("rf_detr"), min_size=96
        )
    backbone, patches = model.source.model.backbone.backbone, torch.arange(25.0).view(1, -1, 1)
    windows = backbone.embeddings.window_partition(patches, 32, 48)
    assert windows[0].flatten().tolist() == [0, 1, 2, 3, 7, 8, 9]


def test_modified_layers_run_in_detector_but_nopad_load_rejects_them(tmp_path):
    hf_model = make_transformers_model("detr")
    processor = make_processor("detr")
    images = make_smooth_images(SIZES[:2])
    model = nopad.from_transformers(hf_model, processor)
    model.model.encoder.layers[0].mlp.activation_fn = torch.nn.Tanh()
    hf_model.bbox_predictor.register_forward_hook(lambda _, __, boxes: boxes * 0.5)
    expected = detect_with_transformers(hf_model, processor, images)
    assert_same_detections(model(images), expected)
    with pytest.warns(UserWarning, match="nopad.load will reject it"):
        nopad.save(model, model_path := tmp_path / "model.safetensors")
    assert_same_detections(nopad.Detector(model_path)(images), expected)
    with pytest.raises(ValueError, match="only Detector runs this file"):
        nopad.load(model_path)


@pytest.mark.parametrize("architecture", ["detr", "rt_detr"])
def test_nan_weight_raises_in_inference_and_gives_nan_losses_in_training(architecture):
    hf_model, images = make_transformers_model(architecture), make_smooth_images(SIZES[:1])
    model = nopad.from_transformers(hf_model, make_processor(architecture))
    hf_model.model.decoder.layers[-1].mlp.fc2.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="output is not finite"):
        model(images)
    with pytest.raises(ValueError, match="NaN or infinity"):
        nopad.Detector(model)
    losses = model.train()(images, make_random_targets([images[0].float()], box_counts=[2]))
    assert torch.stack(list(losses.values())).isnan().all()


def test_replaced_loss_is_called():
    hf_model, images = make_transformers_model("detr"), make_smooth_images(SIZES[:1])
    model = nopad.from_transformers(hf_model, make_processor("detr")).train()
    hf_model.loss_function = lambda logits, labels, *_: (
        logits.sum() * 0 + len(labels[0]["boxes"]),
        {},
        None,
    )
    assert model(images, make_random_targets([images[0].float()], box_counts=[3])) == {"loss": 3}


def test_unsupported_settings_and_patches_are_reported(monkeypatch):
    hf_model, processor = make_transformers_model("detr"), make_processor("detr")
    with pytest.raises(ValueError, match="expected one of transformers' DetrForObjectDetection"):
        nopad.from_transformers(hf_model.model, processor)
    with pytest.raises(ValueError, match="position_embedding_type other than sine"):
        nopad.from_transformers(
            make_transformers_model("detr", position_embedding_type="learned"), processor
        )
    with pytest.raises(ValueError, match="resample must be bilinear"):
        nopad.from_transformers(hf_model, hf.DetrImageProcessor(resample=3))  # 3 is bicubic
    with pytest.raises(TypeError, match="processor must be"):
        nopad.from_transformers(hf_model, None)
    with pytest.warns(UserWarning, match="pad_size is not used"):
        nopad.from_transformers(hf_model, hf.DetrImageProcessor(pad_size={"height": 9, "width": 9}))
    model, images = nopad.from_transformers(hf_model, processor), make_smooth_images(SIZES[:1])
    with (
        hf_model.model.encoder.register_forward_hook(print),
        pytest.warns(UserWarning, match="hooks on model.encoder"),
    ):
        model(images)
    with monkeypatch.context() as patch:
        patch.setattr(type(hf_model.model.decoder), "forward", F.relu)
        with pytest.raises(ValueError, match=r"model\.decoder .* forward has been replaced"):
            model(images)
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    with pytest.raises(ImportError, match=r"tested with transformers 5\.27, and this is 5\.99"):
        nopad.from_transformers(hf_model, processor)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(
        ImportError, match=r"needs transformers: pip install 'nopad\[transformers\]'"
    ):
        nopad.from_transformers(hf_model, processor)
