"""The epoch loop of a run, with its validation, checkpoints and model files."""

import json
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from nopad import _C
from nopad._detector import Detector
from nopad._evaluation.metrics import evaluate_detector
from nopad._serialization.atomic_write import write_atomic
from nopad._serialization.files import serialize_model_file
from nopad._training.artifacts import SAMPLE_COUNT, RunArtifacts
from nopad._training.augmentation import TILE_GROUP_SIZE
from nopad._training.batches import Step, plan_epoch
from nopad._training.checkpoint import TrainState, encode_fields, write_checkpoint
from nopad._training.config import TrainConfig
from nopad._training.custom_transform import CustomTransform, Transform
from nopad._training.dataset import TrainingSet
from nopad._training.dataset_warnings import POOR_AP
from nopad._training.half_precision import to_float16
from nopad._training.loader import DetectionDataset, load_batches
from nopad._training.options import TrainOptions
from nopad._training.output_directory import BEST_FILE, CHECKPOINT_FILE, LAST_FILE
from nopad._training.resume import OPAQUE_KEYS
from nopad._training.run_summary import EtaEstimator
from nopad._training.trainer import Trainer
from nopad._training.validation_split import Split, SplitOrigin
from nopad._utils.distributed import DistributedContext
from nopad._utils.outputs import annotate_os_errors
from nopad._utils.progress import Progress
from nopad._utils.signals import SignalInterrupt, defer_signals

_IMAGE_CACHE_BYTES = 512 << 20  # shared among the data loader's workers


@dataclass
class Run:
    options: TrainOptions
    config: TrainConfig
    world: DistributedContext
    trainer: Trainer
    state: TrainState
    data: TrainingSet
    split: Split  # the training and validation images
    transform: Transform | None
    pretraining_advice: str | None  # printed if the best AP is under POOR_AP

    def __post_init__(self) -> None:
        config, self._directory = self.config, self.options.output
        self._checkpoint_path = self._directory / CHECKPOINT_FILE
        self._keywords = self.options.to_keywords()
        default_workers = 4 if self.world.device.type == "cuda" else 0
        self._workers = default_workers if self.options.workers is None else self.options.workers
        # Decoding is the bottleneck for fast models, and for mosaics, which read four images each.
        uses_cache = "mosaic" in config.augment or self.trainer.model.needs_image_cache
        self._dataset = DetectionDataset(
            self.data,
            min_cached_images=TILE_GROUP_SIZE if config.tile else 0,
            cache_bytes=_IMAGE_CACHE_BYTES // max(self._workers, 1) if uses_cache else 0,
            transform=None if self.transform is None else CustomTransform(self.transform, config),
        )

    def train(self) -> None:
        try:
            self._train_remaining_epochs()
        except KeyboardInterrupt:
            if self.world.is_main_process and (path := self._checkpoint_path).exists():
                message = f"Stopped. To continue from {path}, repeat the command with --resume."
                print(message, file=sys.stderr)
            raise

    def _train_remaining_epochs(self) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        state, world, epoch_count = self.state, self.world, self.config.epochs
        if self._is_finished():
            self._save_model(LAST_FILE)  # the checkpoint may have been copied to a new directory
            limits = {"--epochs": state.epoch >= epoch_count, "--patience": self._has_plateaued()}
            world.log(
                f"Nothing is left to do: the run ended after epoch {state.epoch}. To continue, "
                f"raise {' and '.join(flag for flag, is_reached in limits.items() if is_reached)}."
            )
        elif state.steps_taken:
            position = f"step {state.step + 1} of epoch {state.epoch + 1}"
            world.log(f"Resuming at {position}, from {self._checkpoint_path}.")
        self._writer: SummaryWriter | None = None
        self._eta = EtaEstimator(epoch_count)
        self._artifacts = RunArtifacts(self._directory) if world.is_main_process else None
        self._write_initial_artifacts()
        log_directory, next_step = self._directory / "tensorboard", state.steps_taken + 1
        with annotate_os_errors(log_directory), ExitStack() as stack:
            if world.is_main_process:
                self._writer = stack.enter_context(
                    SummaryWriter(log_directory, purge_step=next_step)
                )
            while not self._is_finished():
                title = f"epoch {state.epoch + 1}/{epoch_count}"
                metrics = self._finish_epoch(self._train_epoch(title))
                eta = self._eta.format_remaining(state.epoch)
                world.log(f"{title}: {_format_metrics(metrics)}{eta}")
        if state.epoch < epoch_count:
            world.log(f"Stopped early: the best epoch was {state.best_epoch}.")
        if self.pretraining_advice and 0 <= state.best_score < POOR_AP:
            world.log(f"An AP of {state.best_score:.3f} is poor. {self.pretraining_advice}")

    def _has_plateaued(self) -> bool:
        patience, best_epoch = self.options.patience, self.state.best_epoch
        if not patience or best_epoch is None:
            return False
        return self.state.epoch - best_epoch >= patience

    def _is_finished(self) -> bool:
        # Only rank 0 has the validation metrics, so it decides on early stopping.
        return self.state.epoch >= self.config.epochs or self.world.gather(self._has_plateaued())[0]

    def _write_initial_artifacts(self) -> None:
        if not self._artifacts:
            return
        settings = encode_fields(self.config)
        readable = {key: value for key, value in settings.items() if key not in OPAQUE_KEYS}
        self._artifacts.write_settings(self._keywords | readable)
        self._artifacts.write_epochs(self.state.epoch_rows)
        if self.state.steps_taken == 0:
            samples = [sample for step in self._plan_epoch() for batch in step for sample in batch]
            self._artifacts.write_samples(self._dataset, samples[:SAMPLE_COUNT], self.trainer.model)

    def _plan_epoch(self) -> list[Step]:
        sizes = [image.size for image in self.data.images]
        return plan_epoch(sizes, self.config, self.state.epoch, self.world.size)

    def _train_epoch(self, title: str) -> dict[str, float]:
        """Run the remaining steps of the current epoch, and return its training metrics."""
        state, world, steps = self.state, self.world, self._plan_epoch()
        self._eta.set_initial_progress(state.epoch + state.step / len(steps))
        batches = [step[world.rank] for step in steps[state.step :]]
        image_counts = [sum(map(len, step)) for step in steps[state.step :]]
        loader = load_batches(self._dataset, batches, self._workers, world.device.type == "cuda")
        step_start = last_save = time.monotonic()
        with (
            defer_signals() as signals,
            closing(loader),
            Progress(sum(image_counts), title, world.is_main_process) as bar,
        ):
            for (images, targets), batch, image_count in zip(
                loader, batches, image_counts, strict=True
            ):
                seeds = np.random.SeedSequence([self.config.seed, state.steps_taken, world.rank])
                torch.manual_seed(seeds.generate_state(1).item())
                lr = self.config.compute_lr(state.epoch, state.step, len(steps))
                indices = (index for sample in batch for index in sample.image_indices)
                files = [self.data.images[index].file for index in indices]
                losses = self.trainer.step(images, targets, lr, files)
                loss, step_end = sum(losses.values()), time.monotonic()
                state.record_step(loss, lr, image_count, step_end - step_start)
                step_start = step_end
                self._log_scalars("train", losses | {"loss": loss, "lr": lr})
                eta = self._eta.format_remaining(state.epoch + state.step / len(steps))
                bar.update(image_count, f"loss {loss:.3f}{eta}")
                if state.step == len(steps) or world.all_reduce_max(len(signals)):
                    break
                if time.monotonic() - last_save > 60 * self.options.checkpoint_minutes:
                    self._save_checkpoint()
                    last_save = time.monotonic()
            # Save a checkpoint before the first model file: --resume rejects a model without one.
            if world.all_reduce_max(len(signals)) or not self._checkpoint_path.exists():
                self._save_checkpoint()
            # All ranks wait here for the checkpoint, since torchrun kills the rest when one exits.
            if signal_number := world.all_reduce_max(max(signals, default=0)):
                raise SignalInterrupt(signal_number)
        if metrics := state.summarize_epoch():
            self._log_scalars("train", {"images_per_second": metrics["images_per_second"]})
        return metrics

    def _finish_epoch(self, training_metrics: dict[str, float]) -> dict[str, float]:
        """Validate and save the model, and return all metrics of the epoch."""
        state = self.state
        try:
            metrics = training_metrics | self._validate()
            self._save_model(LAST_FILE)
            with defer_signals():
                state.epoch, state.step, state.epoch_totals = state.epoch + 1, 0, {}
                rounded = {name: float(f"{value:.5g}") for name, value in metrics.items()}
                state.epoch_rows.append(
                    {"epoch": state.epoch, "steps": state.steps_taken} | rounded
                )
            if self._artifacts:
                self._artifacts.write_epochs(state.epoch_rows)
        finally:
            # This also runs after an interrupt, so that a resumed run repeats only the validation.
            with defer_signals():
                self._save_checkpoint()
        return metrics

    def _validate(self) -> dict[str, float]:
        if not self.split.validation:
            return {}
        self.trainer.broadcast_buffers()
        detector = Detector(self.trainer.export_inference_weights(), device=self.world.device)
        evaluation = evaluate_detector(detector, self.split.validation, self.world)
        state = self.state
        metrics = {name: value for name, value in evaluation.means.items() if value is not None}
        self._log_scalars("validation", metrics)
        mean_ap = fmean([value for name, value in metrics.items() if name.endswith("AP")] or [0])
        state.score_threshold = evaluation.threshold
        # A small automatic split often gives equal APs, and then the later epoch counts as best.
        accepts_tie = self.split.origin is not SplitOrigin.GIVEN and not self.options.patience
        is_best = mean_ap > state.best_score or (accepts_tie and mean_ap == state.best_score)
        if self._artifacts and is_best:
            self._save_model(BEST_FILE)
            title = f"{self._directory / BEST_FILE}, of epoch {state.epoch + 1}"
            if self.split.origin is SplitOrigin.TRAINING_IMAGES:
                title += ", on its training images"
            self._artifacts.write_report(evaluation, title)
            state.best_score, state.best_epoch = mean_ap, state.epoch + 1
        return metrics

    def _log_scalars(self, group: str, values: dict[str, float]) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, self.state.steps_taken)

    def _save_model(self, name: str) -> None:
        if not self.world.is_main_process:
            return
        file = self.trainer.export_inference_weights()
        if (threshold := self.state.score_threshold) is not None:
            metadata = file.metadata | {"best_threshold": json.dumps(threshold)}
            file = _C.ModelFile(metadata, file.tensors)
        if self.options.save_half:
            file = to_float16(file, self.trainer.model)
        write_atomic(self._directory / name, serialize_model_file(file))

    def _save_checkpoint(self) -> None:
        if self._writer:  # only rank 0 has one
            path = self._checkpoint_path
            write_checkpoint(path, self.trainer, self.state, self.config, self._keywords)
            self._writer.flush()


def _format_metrics(metrics: dict[str, float]) -> str:
    texts = []
    if "loss" in metrics:
        texts += [f"loss {metrics['loss']:.4f}", f"{metrics['images_per_second']:.1f} images/s"]
    for name, value in metrics.items():
        if name.endswith(("AP", "AP50")):
            texts.append(f"{name.replace('_', ' ')} {value:.3f}")
    return ", ".join(texts)
