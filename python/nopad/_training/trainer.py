"""Runs optimizer steps on one rank."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nopad import _C
from nopad._batches.image_batch import ImageBatch
from nopad._models.model import Model
from nopad._serialization.files import to_model_file
from nopad._training.config import TrainConfig
from nopad._training.ema import ModelEma
from nopad._training.freeze import LayerFreezer
from nopad._training.loader import Target
from nopad._utils.distributed import DistributedContext


class Trainer:
    def __init__(self, model: Model, config: TrainConfig, world: DistributedContext) -> None:
        self.model = model.to(world.device).train()
        self._world, self._frozen = world, LayerFreezer(model, config.freeze or ())
        self._dtype, self._max_grad_norm = getattr(torch, config.precision), config.max_grad_norm
        self.module: nn.Module = model  # the model, or its DDP wrapper
        if world.size > 1:
            self.module = DistributedDataParallel(
                model, find_unused_parameters=model.has_unused_parameters
            )
        self._parameters, parameters_by_lr_scale = [], defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                scale = config.backbone_lr_scale if name.startswith(model.backbone_prefixes) else 1
                parameters_by_lr_scale[scale].append(parameter)
                self._parameters.append(parameter)
        self._lr_scales = list(parameters_by_lr_scale)
        self.optimizer = torch.optim.AdamW(
            [{"params": group} for group in parameters_by_lr_scale.values()],
            config.lr,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self.scaler = torch.GradScaler(world.device.type, enabled=self._dtype == torch.float16)
        self.ema = ModelEma(model, config.ema) if config.ema else None

    def step(
        self, images: ImageBatch, targets: Sequence[Target], lr: float, files: Sequence[Path]
    ) -> dict[str, float]:
        """Update the weights, and return each loss averaged over the ranks.

        A non-finite loss or gradient raises an error that names `files`, before the update.
        """
        losses = self._forward(images, targets)
        local_losses = torch.stack(list(losses.values()))
        self.optimizer.zero_grad()
        self.scaler.scale(local_losses.sum()).backward()
        self.scaler.unscale_(self.optimizer)
        grad_norm = nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
        # Losses are matched by name, since a rank whose images have no object may lack some.
        mean_losses: dict[str, float] = defaultdict(float)
        loss_by_name = dict(zip(losses, local_losses.tolist(), strict=True))
        for rank_losses in self._world.gather(loss_by_name):
            for name, value in rank_losses.items():
                mean_losses[name] += value / self._world.size
        if not math.isfinite(sum(mean_losses.values())):
            self._raise_non_finite("loss", [] if local_losses.isfinite().all() else files)
        if not self.scaler.is_enabled() and not grad_norm.isfinite():
            self._raise_non_finite("gradient", files)
        for group, scale in zip(self.optimizer.param_groups, self._lr_scales, strict=True):
            group["lr"] = lr * scale
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.ema:
            self.ema.update()
        return dict(mean_losses)

    def export_training_weights(self) -> _C.ModelFile:
        return self._frozen.unfreeze_in_file(to_model_file(self.model))

    def export_inference_weights(self) -> _C.ModelFile:
        """Return the model to evaluate and save, with the EMA weights if EMA is enabled."""
        file = self.export_training_weights()
        return self.ema.apply_to(file) if self.ema else file

    def broadcast_buffers(self) -> None:
        """Copy rank 0's batch norm statistics to all ranks, which saw different last batches."""
        if self._world.size == 1:
            return
        ema_tensors = self.ema.state_dict()["tensors"].values() if self.ema else ()
        for tensor in (*self.model.buffers(), *ema_tensors):
            dist.broadcast(tensor, 0)

    def _forward(self, images: ImageBatch, targets: Sequence[Target]) -> dict[str, Tensor]:
        device = self._world.device
        targets = [
            {key: value.to(device, non_blocking=True) for key, value in target.items()}
            for target in targets
        ]
        try:
            # The data loader resizes, because images are grouped into batches by resized size.
            with (
                self.model.use_resized_inputs(),
                torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32),
            ):
                return dict(self.module(images.to(device, non_blocking=True), targets))
        except _C.SingleValueStatisticsError as error:
            if len(images) > 1:
                raise
            raise ValueError(
                "this model needs two images in a batch: raise --batch-size or --batch-pixels"
            ) from error

    def _raise_non_finite(self, quantity: str, files: Sequence[Path]) -> NoReturn:
        names = (str(file) for rank_files in self._world.gather(files) for file in rank_files)
        raise ValueError(
            f"the {quantity} is not finite on {', '.join(names)}; start another run with a "
            "lower --lr"
        )
