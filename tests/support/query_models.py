"""Small DETR-style models from transformers, and their reference results at a batch size of 1."""

import torch
import transformers as hf
from torch import nn

ARCHITECTURES = (
    "detr",
    "table",  # Table Transformer
    "deformable",
    "deformable_two_stage",
    "rt_detr",
    "rt_detr_v2",
    "rt_detr_discrete",
    "d_fine",
    "rf_detr",
)
CLASS_COUNT = 4


def _make_config(architecture, kwargs):
    stage_channels = [8, 16, 24, 32]
    resnet_options = {
        "depths": [1] * 4,
        "hidden_sizes": stage_channels,
        "layer_type": "basic",
        "embedding_size": 8,
    }
    if architecture == "rf_detr":
        backbone = hf.RfDetrDinov2Config(
            hidden_size=16,
            num_hidden_layers=3,
            num_attention_heads=2,
            patch_size=8,
            image_size=64,
            num_windows=2,
            out_indices=[1, 3],
        )
        attention_head_counts = {
            "decoder_self_attention_heads": 2,
            "decoder_cross_attention_heads": 4,
        }
        return hf.RfDetrConfig(
            backbone_config=backbone, group_detr=3, **attention_head_counts, **kwargs
        )
    kwargs = {
        "encoder_ffn_dim": 24,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        **kwargs,
    }
    if architecture in ("detr", "table"):
        return (hf.DetrConfig if architecture == "detr" else hf.TableTransformerConfig)(
            backbone_config=hf.ResNetConfig(**resnet_options, out_indices=[3]),
            encoder_layers=2,
            **kwargs,
        )
    if architecture.startswith("deformable"):
        backbone = hf.ResNetConfig(**resnet_options, out_indices=[2, 3])
        is_two_stage = architecture.endswith("two_stage")
        two_stage_options = {
            "two_stage": is_two_stage,
            "with_box_refine": is_two_stage,
            "two_stage_num_proposals": 12,
        }
        return hf.DeformableDetrConfig(
            backbone_config=backbone,
            encoder_layers=2,
            **two_stage_options,
            **kwargs | {"d_model": 64},
        )
    kwargs |= {
        "encoder_in_channels": stage_channels[1:],
        "encoder_hidden_dim": 32,
        "decoder_in_channels": [32] * 3,
        "num_denoising": 12,
    }
    if architecture == "d_fine":
        backbone = hf.HGNetV2Config(
            stem_channels=[3, 8, 8],
            stage_in_channels=[8, *stage_channels[:3]],
            stage_mid_channels=[8] * 4,
            stage_out_channels=stage_channels,
            hidden_sizes=stage_channels,
            stage_num_blocks=[1] * 4,
            stage_numb_of_layers=[2] * 4,
            use_learnable_affine_block=True,
            out_indices=[2, 3, 4],
        )
        return hf.DFineConfig(
            backbone_config=backbone, decoder_n_points=[3, 6, 3], depth_mult=0.34, **kwargs
        )
    backbone = hf.RTDetrResNetConfig(**resnet_options, out_indices=[2, 3, 4])
    if architecture == "rt_detr":
        return hf.RTDetrConfig(backbone_config=backbone, **kwargs)
    return hf.RTDetrV2Config(
        backbone_config=backbone,
        decoder_method="discrete" if "discrete" in architecture else "default",
        **kwargs,
    )


def make_transformers_model(architecture, **overrides):
    kwargs = {
        "d_model": 32,
        "decoder_ffn_dim": 24,
        "decoder_layers": 2,
        "num_queries": 12,
        "dropout": 0.0,
    }
    config = _make_config(
        architecture, kwargs | {"num_labels": CLASS_COUNT, "auxiliary_loss": True} | overrides
    )
    return _randomize_weights(hf.AutoModelForObjectDetection.from_config(config)).eval()


@torch.no_grad()
def _randomize_weights(model):
    """Replace the zero-initialized heads, which give all queries the same box and score."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.weight.normal_(
                std=(0.3 if "bbox" in name else 1.2) / module.weight[0].numel() ** 0.5
            )
            if module.bias is not None and "sampling_offsets" not in name:
                module.bias.normal_(std=0.1)
        elif isinstance(module, nn.Embedding):
            module.weight.normal_(std=0.3 if "reference" in name else 1)
        elif hasattr(module, "running_var"):
            module.weight.uniform_(0.7, 1.2)
            module.running_var.uniform_(0.8, 1.5)
            module.running_mean.normal_(std=0.1)
    return model


def make_processor(architecture, size=None):
    if architecture in ("detr", "table", "deformable", "deformable_two_stage"):
        processor_type = (
            hf.DeformableDetrImageProcessor
            if "deformable" in architecture
            else hf.DetrImageProcessor
        )
        return processor_type(size=size or {"shortest_edge": 90, "longest_edge": 170})
    processor_type = (
        hf.RfDetrImageProcessor if architecture == "rf_detr" else hf.RTDetrImageProcessor
    )
    return processor_type(size=size or {"height": 96, "width": 96})


def make_smooth_images(sizes):
    """Return uint8 images with low-frequency content, which resizing does not average out."""
    coarse = (torch.rand(1, 3, 7, 9) for _ in sizes)
    smooth = (
        nn.functional.interpolate(grid, size, mode="bilinear")[0]
        for grid, size in zip(coarse, sizes, strict=True)
    )
    return [(image * 215 + torch.rand_like(image) * 40).byte() for image in smooth]


@torch.no_grad()
def detect_with_transformers(source, processor, images, sizes=None):
    results = []
    for index, image in enumerate(images):
        size = {"size": dict(zip(("height", "width"), sizes[index], strict=True))} if sizes else {}
        outputs = source(**processor(image, return_tensors="pt", **size))
        (result,) = processor.post_process_object_detection(outputs, 0, [image.shape[1:]])
        results.append(result)
    return results
