"""Creates the model that a run starts from."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from nopad._data.labels import Id, LabeledDataset
from nopad._models.conversion import from_torchvision
from nopad._models.downloads import explain_download_errors
from nopad._models.model import Model, TrainingDefaults, require_model
from nopad._models.pretrained import load_pretrained
from nopad._models.query.library import is_transformers_checkpoint
from nopad._models.query.model import load_transformers_model
from nopad._models.rcnn_config import list_optional_heads
from nopad._serialization.files import load
from nopad._training.architectures import BUILDERS, SMALL_MODELS, build_detector
from nopad._training.auto_anchor import AnchorConfig, fit_anchors
from nopad._training.backbones import use_timm_backbone
from nopad._training.checkpoint import Checkpoint
from nopad._training.dataset import count_keypoints
from nopad._training.head_reset import reset_predictors
from nopad._training.options import TrainOptions
from nopad._training.resume import compute_weights_digest

_BACKBONE_ONLY_WEIGHTS = ("imagenet", "none")


class ModelFactory:
    """Creates the model in two steps, because the model and the labels depend on each other.

    The constructor loads a complete model, whose channel count is needed to read the images.
    `create_model` then adapts it to the labels, or builds a new model for them.
    """

    def __init__(
        self, options: TrainOptions, checkpoint: Checkpoint | None, user_model: nn.Module | None
    ) -> None:
        self._options, self._checkpoint = options, checkpoint
        self.arch, self.weights, self.backbone = options.arch, options.weights, options.backbone
        self.weights_digest: str | None = None
        self.anchor_config: AnchorConfig | None = None  # set only if `fit_anchors` has run
        self.kept_classes: list[str] | None = None  # the classes whose predictor weights are kept
        self._model: Model | None = None
        if user_model is not None:
            if self.arch or self.weights or self.backbone:
                raise ValueError("model cannot be combined with arch, weights or backbone")
            self.weights = "a model given to nopad.train"
            is_wrapped = isinstance(user_model, Model)
            self._model = require_model(user_model if is_wrapped else from_torchvision(user_model))
        if checkpoint:
            saved = checkpoint.config
            self.arch, self.weights, self.backbone = saved.arch, saved.weights, saved.backbone
            self.weights_digest = saved.weights_digest
            self._model = self._model or checkpoint.model
        elif user_model is None:
            self._model = self._load_weights(self.weights or "imagenet")
        self.is_backbone_only = self.weights in _BACKBONE_ONLY_WEIGHTS
        self.channels = len(self._model.transform.image_mean) if self._model else 3
        heads = list_optional_heads(self._model) if self._model else str(self.arch)
        self.has_keypoints = "keypoint" in heads

    def _load_weights(self, weights: str) -> Model | None:
        """Load the detector that `weights` names. Return None for "imagenet" and "none"."""
        self.weights = weights
        if weights in _BACKBONE_ONLY_WEIGHTS:
            self.arch = self.arch or SMALL_MODELS[0]
            return None
        if self.backbone:
            raise ValueError("a complete model in --weights has its own backbone: drop --backbone")
        if weights == "coco":
            if self.arch is None or self.arch not in BUILDERS:
                raise ValueError(f"--weights coco needs an --arch among {', '.join(BUILDERS)}")
            return require_model(load_pretrained(self.arch))
        if self.arch:
            raise ValueError("a model file in --weights has its own architecture: drop --arch")
        model = (
            load_transformers_model(weights)
            if is_transformers_checkpoint(weights)
            else require_model(load(weights))
        )
        self.weights_digest = compute_weights_digest(weights)
        return model

    def create_model(self, classes: dict[str, Id], datasets: Sequence[LabeledDataset]) -> Model:
        """Return a model that predicts `classes`, which maps each name to its category id."""
        model, checkpoint = self._model, self._checkpoint
        if checkpoint and model is checkpoint.model:
            return checkpoint.model
        names, ids = list(classes), list(classes.values())
        if model is None or model.first_label:
            names, ids = ["background", *names], [0, *ids]
        keypoint_count = count_keypoints(datasets)
        if model is None:
            model = self._build_model(classes, datasets, max(keypoint_count, 1))
        else:
            old_labels = reset_predictors(model, names, max(keypoint_count, 1))[model.first_label :]
            self.kept_classes = [
                name for name, label in zip(classes, old_labels, strict=True) if label is not None
            ]
        if "keypoint" in list_optional_heads(model):
            if not keypoint_count:
                raise ValueError("the annotations have no keypoints to learn from")
            model.skeleton = max((dataset.skeleton for dataset in datasets), key=len)
        model.class_names, model.category_ids = names, ids
        if checkpoint:  # restore the checkpoint's state into the user's model object
            try:
                model.load_state_dict(checkpoint.model.state_dict())
            except RuntimeError as error:
                message = f"cannot resume with another model than the run's: {error}"
                raise ValueError(message) from error
            model.copy_settings_from(checkpoint.model)
        return model

    def _build_model(
        self, classes: dict[str, Id], datasets: Sequence[LabeledDataset], keypoint_count: int
    ) -> Model:
        options, arch, is_pretrained = self._options, str(self.arch), self.weights == "imagenet"
        has_pretrained_resnet = is_pretrained and not self.backbone
        if arch in SMALL_MODELS and not (options.min_size or options.max_size):
            anchors = fit_anchors(datasets, classes, options.tile)
            # At a larger image size, the receptive field of three ResNet stages is too small.
            has_last_stage = (
                anchors.is_larger_than_default and has_pretrained_resnet and "rcnn" in arch
            )
            self.anchor_config = replace(anchors, has_last_stage=has_last_stage)
        with explain_download_errors(
            f"the ImageNet backbone of {self.backbone or arch}",
            "give --weights none, or a model file without --arch and --backbone",
        ):
            detector = build_detector(
                arch,
                len(classes) + 1,
                keypoint_count,
                pretrained=has_pretrained_resnet,
                anchor_config=self.anchor_config,
            )
            if self.backbone:
                use_timm_backbone(detector, self.backbone, is_pretrained)
        return require_model(from_torchvision(detector))

    def get_training_defaults(self, model: Model) -> TrainingDefaults:
        """Return the defaults for `model`. A resumed run keeps the values that it started with."""
        defaults = model.get_training_defaults()
        if self._checkpoint:
            saved = self._checkpoint.config
            return replace(
                defaults,
                lr=saved.lr,
                backbone_lr_scale=saved.backbone_lr_scale,
                max_grad_norm=saved.max_grad_norm,
                weight_decay=saved.weight_decay,
                batch_size=saved.batch_size,
                augment=tuple(saved.augment),
                freeze=saved.freeze,
            )
        if self.anchor_config and self.anchor_config.has_last_stage:
            # A low backbone learning rate keeps a small dataset from overfitting ResNet's layer4.
            return replace(defaults, lr=1e-3, backbone_lr_scale=0.1, batch_size=2)
        if self.is_backbone_only and self.arch in SMALL_MODELS:
            return replace(defaults, lr=5e-4)
        return defaults
