"""Turns `TrainOptions` into a `Run` that is ready for its first step."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from nopad import _C
from nopad._data.labels import Id, LabeledDataset
from nopad._evaluation.metrics import check_evaluable, count_scored_objects
from nopad._models.model import Model
from nopad._models.rcnn_config import OPTIONAL_HEADS, list_optional_heads
from nopad._serialization.files import check_runnable, to_model_file
from nopad._training import dataset_warnings as advice
from nopad._training.augmentation import AUGMENTATIONS, MAX_SCALE
from nopad._training.checkpoint import TrainState
from nopad._training.config import TrainConfig
from nopad._training.custom_transform import Transform
from nopad._training.dataset import TrainingSet, build_training_set, choose_classes, compute_digest
from nopad._training.dataset_loader import estimate_white_level, read_datasets
from nopad._training.detection_limit import ObjectCount, count_max_objects, raise_detection_limit
from nopad._training.flips import FLIPS, find_flip_conflict
from nopad._training.freeze import BATCH_NORMS
from nopad._training.model_factory import ModelFactory
from nopad._training.object_sizes import describe_tiny_objects
from nopad._training.options import TrainOptions
from nopad._training.output_directory import find_checkpoint, prepare_output_directory
from nopad._training.resume import check_config_unchanged, check_initial_model
from nopad._training.run import Run
from nopad._training.run_summary import format_run_header
from nopad._training.trainer import Trainer
from nopad._training.validation_split import Split, SplitOrigin, choose_split, select_objects
from nopad._utils.distributed import DistributedContext


class RunBuilder:
    def __init__(self, options: TrainOptions, world: DistributedContext) -> None:
        self._checkpoint = checkpoint = find_checkpoint(options.output, options.resume, world)
        self._options, self._world = options, world
        self._is_legacy = checkpoint is not None and checkpoint.config.has_legacy_defaults
        if checkpoint:
            for warning in checkpoint.upgrade_warnings:
                self._warn(f"{checkpoint.path} is from an earlier release: {warning}.")
            check_initial_model(checkpoint, options)
            if options.val_fraction is None:  # the run keeps its split if the flag is omitted
                self._options = replace(options, val_fraction=checkpoint.keywords["val_fraction"])

    def build(self, user_model: nn.Module | None = None, transform: Transform | None = None) -> Run:
        """Return the run. No output file is written until all options and labels are validated."""
        options, checkpoint = self._options, self._checkpoint
        torch.manual_seed(options.seed)
        factory = ModelFactory(options, checkpoint, user_model)
        datasets, validation = read_datasets(options, factory, checkpoint)
        input_files = [file for data in (*datasets, validation) if data for file in data.files]
        classes = self._choose_classes(datasets)
        split = choose_split(options, datasets, validation, list(classes), self._is_legacy)
        if options.patience and not split.validation:
            flags = "--patience" if checkpoint else "--patience or --val-fraction 0"
            raise ValueError(f"--patience needs images to validate on: remove {flags}")

        model = factory.create_model(classes, split.datasets)
        data = self._collect_training_set(split.datasets, list(classes), model, factory.channels)
        self._apply_size_options(model)
        val_images = select_objects(split.validation, list(classes)) if split.validation else []
        max_objects = count_max_objects(data.images + val_images, model.tile)
        self._apply_detection_limit(model, max_objects)

        config = self._resolve_config(factory, model, classes, split, data, transform is not None)
        _check_resized_sizes(config, data)
        if checkpoint:
            check_config_unchanged(checkpoint, config)
        split = split._replace(validation=self._check_validation(model, split.validation))
        trainer = self._create_trainer(model, config)

        state = checkpoint.state if checkpoint else TrainState()
        hint = (
            advice.recommend_pretrained_model(options, data) if factory.is_backbone_only else None
        )
        run = Run(options, config, self._world, trainer, state, data, split, transform, hint)
        if self._world.is_main_process:
            prepare_output_directory(options.output, input_files)
            self._warn_about_data(run, bool(factory.anchor_config), max_objects)
            self._print_header(run, factory)
        return run

    def _warn(self, message: str | None) -> None:
        if message and self._world.is_main_process:
            print(f"Warning: {message}", file=sys.stderr)

    def _choose_classes(self, datasets: Sequence[LabeledDataset]) -> dict[str, Id]:
        classes = choose_classes(datasets, self._options.classes)
        if self._checkpoint and self._is_legacy:
            # Older releases may have parsed different classes or ids from the same label files.
            model = self._checkpoint.model
            pairs = zip(model.class_names or [], model.category_ids or [], strict=True)
            saved_classes = dict(list(pairs)[model.first_label :])
            if not self._options.classes or list(classes) == list(saved_classes):
                return saved_classes
        return classes

    def _collect_training_set(
        self, datasets: list[LabeledDataset], class_names: list[str], model: Model, channels: int
    ) -> TrainingSet:
        """Return the training set, and set `model.white`, the pixel value that maps to 1.0."""
        has_masks, has_keypoints = (head in list_optional_heads(model) for head in OPTIONAL_HEADS)
        data = build_training_set(
            datasets, class_names, has_masks, has_keypoints, channels, model.first_label
        )
        white: float | None = self._options.white
        if not white and not self._checkpoint:
            white = estimate_white_level(data.images)
        if white:
            model.white = white
            self._world.log(
                f"Pixel values over 8 bits range from 0 to {white - 1:.0f} in this model."
            )
        return replace(data, white=model.white)

    def _apply_size_options(self, model: Model) -> None:
        options, max_size = self._options, self._options.max_size
        if self._checkpoint and options.min_size and not max_size:
            max_size = self._checkpoint.config.max_size  # or min_size would increase max_size
        with _validate_after_flag("--min-size", model):
            model.set_resize_limits(options.min_size, max_size)
        if options.size_divisible:
            with _validate_after_flag("--size-divisible", model):
                model.set_size_divisible(options.size_divisible)
        if options.tile is not None:
            with _validate_after_flag("--tile", model):
                model.tile = options.tile or None

    def _apply_detection_limit(self, model: Model, max_objects: ObjectCount) -> None:
        if requested := self._options.detections_per_image:
            with _validate_after_flag("--detections-per-image", model):
                model.request_detections(requested)
            return
        old_limit = model.detection_limit
        raise_detection_limit(model, max_objects.objects)
        if model.detection_limit > old_limit:
            self._world.log(
                f"The detection limit rises from {old_limit} to {model.detection_limit}, "
                f"for {max_objects.objects} objects in {max_objects.file}."
            )

    def _resolve_config(
        self,
        factory: ModelFactory,
        model: Model,
        classes: dict[str, Id],
        split: Split,
        data: TrainingSet,
        has_transform: bool,
    ) -> TrainConfig:
        options, defaults = self._options, factory.get_training_defaults(model)
        has_keypoints = data.keypoint_count > 0
        conflict = find_flip_conflict(split.datasets, list(classes), has_keypoints)
        augment = self._choose_augmentations(defaults.augment, conflict, has_keypoints)
        if options.batch_size and options.batch_pixels:
            self._world.log("--batch-size is not used: --batch-pixels overrides it.")
        freeze = defaults.freeze
        if options.freeze is not None:
            freeze = None if options.freeze == ["none"] else options.freeze or ["backbone"]
        weight_decay, validation = options.weight_decay, split.validation
        return TrainConfig(
            epochs=options.epochs,
            batch_size=options.batch_size or defaults.batch_size,
            batch_pixels=options.batch_pixels,
            lr=options.lr or defaults.lr,
            weight_decay=defaults.weight_decay if weight_decay is None else weight_decay,
            schedule=options.schedule,
            warm_up=options.warm_up,
            min_size=list(model.transform.min_size),
            max_size=model.transform.max_size,
            augment=augment,
            precision=options.precision,
            seed=options.seed,
            tile=model.tile,
            ema=options.ema,
            freeze=freeze,
            has_transform=has_transform,
            fixed_size=list(reversed(model.transform.fixed_size or ())) or None,
            letterbox_size=defaults.letterbox_size,
            has_static_shape=defaults.has_static_shape,
            size_multiple=defaults.size_multiple,
            antialias=defaults.antialias,
            has_batch_norm=any(isinstance(module, BATCH_NORMS) for module in model.modules()),
            backbone_lr_scale=defaults.backbone_lr_scale,
            max_grad_norm=defaults.max_grad_norm,
            replaced_losses=model.list_replaced_losses(),
            detections_per_image=model.detection_limit,
            white=model.white,
            size_divisible=getattr(model, "size_divisible", 1),
            arch=factory.arch,
            weights=factory.weights,
            weights_digest=factory.weights_digest,
            backbone=factory.backbone,
            class_names=list(classes),
            category_ids=list(classes.values()),
            box_digest=compute_digest(data.images),
            mask_keypoint_digest=compute_digest(data.images, data.has_masks, has_keypoints),
            validation_digest=compute_digest(validation.images, has_masks=True, has_keypoints=True)
            if validation
            else None,
            process_count=self._world.size,
            thread_count=torch.get_num_threads(),
            has_legacy_defaults=self._is_legacy,
        )

    def _choose_augmentations(
        self, defaults: Sequence[str], conflict: str | None, has_keypoints: bool
    ) -> list[str]:
        """Return the names in canonical order. `conflict` says why flips could corrupt labels."""
        requested = self._options.augment
        names = set(defaults if requested is None else requested)
        if conflict and requested is None and not self._checkpoint:
            self._world.log(f"Images are not flipped: {conflict}.")
            names -= set(FLIPS)
        if self._is_legacy and has_keypoints:  # older releases ignored flips of unpaired keypoints
            names -= set(FLIPS) - set(defaults)
        if conflict and names & set(FLIPS):
            self._warn(f"images are flipped, although {conflict}.")
        return [name for name in AUGMENTATIONS if name in names]

    def _check_validation(
        self, model: Model, validation: LabeledDataset | None
    ) -> LabeledDataset | None:
        """Check that `model` can be evaluated. Return `validation`, or None if it has no object."""
        detector = check_runnable(to_model_file(model))
        if not validation:
            return None
        check_evaluable(detector, validation)
        if count_scored_objects(detector, validation):
            return validation
        self._world.log(f"{validation.source} has no object to score, so there is no validation.")
        if self._options.patience:
            raise ValueError(f"--patience needs metrics, but {validation.source} has no objects")
        return None

    def _create_trainer(self, model: Model, config: TrainConfig) -> Trainer:
        trainer = Trainer(model, config, self._world)
        if checkpoint := self._checkpoint:
            trainer.optimizer.load_state_dict(checkpoint.optimizer)
            trainer.scaler.load_state_dict(checkpoint.scaler)
            if trainer.ema and checkpoint.ema:
                trainer.ema.load_state_dict(checkpoint.ema)
        return trainer

    def _warn_about_data(self, run: Run, uses_auto_anchor: bool, max_objects: ObjectCount) -> None:
        model, images, split = run.trainer.model, run.data.images, run.split
        held_out = None if split.origin is SplitOrigin.TRAINING_IMAGES else split.validation
        for warning in advice.list_dataset_warnings(images, held_out, model):
            self._warn(warning)
        if self._checkpoint:  # the warnings below suggest flags that --resume would reject
            return
        self._warn(describe_tiny_objects(images, model, run.config, uses_auto_anchor))
        self._warn(advice.describe_excess_objects(max_objects, model))
        notice = advice.describe_elongated_images(images, run.config)
        if notice and self._options.min_size and not self._options.max_size:
            self._world.log(notice)

    def _print_header(self, run: Run, factory: ModelFactory) -> None:
        model, images, world = run.trainer.model, run.data.images, self._world
        world.log(format_run_header(factory, model, run.config, world))
        for notice in run.split.notices:
            world.log(notice)
        world.log(advice.format_class_counts(images, run.config.class_names, model.first_label))
        if (
            run.pretraining_advice
            and not self._checkpoint
            and len(images) < advice.SMALL_DATASET_SIZE
        ):
            world.log(f"This is a small dataset. {run.pretraining_advice}")


@contextmanager
def _validate_after_flag(flag: str, model: Model) -> Iterator[None]:
    """Validate the config of `model` after the block, and name `flag` in the error."""
    yield
    try:
        model.get_config()
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from error


def _check_resized_sizes(config: TrainConfig, data: TrainingSet) -> None:
    """Reject sizes that the model cannot take, before the data loader allocates such an image."""
    if "scale" in config.augment and (config.fixed_size or config.has_static_shape):
        raise ValueError("--augment scale resizes images, but this model has a fixed input size")
    is_rectangular = len(set(config.letterbox_size or ())) > 1
    if "quarter-turn" in config.augment and config.has_static_shape and is_rectangular:
        raise ValueError("--augment quarter-turn conflicts with a rectangular fixed input size")
    scale = MAX_SCALE if "scale" in config.augment else 1
    for image in data.images:
        height, width = config.compute_resized_size(image.size, max(config.min_size), scale)
        if height * width > _C.MAX_RESIZED_PIXELS:
            raise ValueError(
                f"{image.file} would be resized to {width} x {height}, over the limit of "
                f"{_C.MAX_RESIZED_PIXELS} pixels: lower --min-size or --max-size"
            )
