"""A Lightning callback that logs mAP and the best F1."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._extras import needs_extra
from ..detection import Detections
from ..evaluation import DetectionEvaluator
from ..evaluation.distributed import count_ranks, gather
from ..metrics import MetricCurves

with needs_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer

    from ._sampler import replay_sampler


class DetectionMetrics(Callback):
    """Evaluates what `validation_step` and `test_step` return, over all ranks.

    A step returns its predictions, if the batch is `(images, targets)`; or `(preds, targets)`; or a
    dict of "preds", "targets" and optionally "image_ids". An image with no id gets its index from
    the sampler, so that one which the sampler repeats counts once.

    Each epoch logs the keys of `summary()`, `best_f1` and `best_f1_threshold`, after `val_` or
    `test_`: monitor "val_map", say. With several loaders, Lightning's `/dataloader_idx_N` follows.

    Args:
        num_classes, options: Those of `DetectionEvaluator`.
        f1_iou_threshold: The default is 0.5, or the first threshold if that is not evaluated.
        prefix: Goes before each key: "voc_" gives "val_voc_map". A second callback needs one.

    Attributes:
        results: The latest epoch's `MetricCurves` for each loader, to print or plot.
    """

    def __init__(
        self,
        num_classes: int | None = None,
        *,
        f1_iou_threshold: float | None = None,
        prefix: str = "",
        **options: Any,
    ) -> None:
        self._prefix = prefix
        self._options = {"num_classes": num_classes, **options}
        # Bad options then fail here, and not after the first epoch.
        trial = DetectionEvaluator(**self._options).compute(sync=False)
        first = trial.settings.iou_thresholds[trial.settings.default_threshold_index()]
        self._f1_iou_threshold = first if f1_iou_threshold is None else f1_iou_threshold
        trial.best_f1(self._f1_iou_threshold)
        self.results: list[MetricCurves] = []
        self._loaders: list[_LoaderState] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = vars(trainer)["callbacks"]
        prefixes = [each._prefix for each in callbacks if isinstance(each, DetectionMetrics)]
        if prefixes.count(self._prefix) > 1:
            raise ValueError(
                "DetectionMetrics: prefix must differ between callbacks, or one would overwrite "
                f"what the other logs, got {self._prefix!r} twice"
            )
        if trainer.precision in ("16-true", "bf16-true"):
            warnings.warn(
                f"DetectionMetrics: precision={trainer.precision!r} rounds the boxes of each "
                "batch, and so moves the mAP. A mixed precision does not.",
                stacklevel=1,
            )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sanity = trainer.sanity_checking
        counts = trainer.num_sanity_val_batches if sanity else trainer.num_val_batches
        self._start(trainer.val_dataloaders, counts)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer.test_dataloaders, trainer.num_test_batches)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._loaders[dataloader_idx].update(outputs, batch, batch_idx)

    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("val", pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish("test", pl_module)

    def _start(self, loaders: Any, counts: Sequence[float]) -> None:
        loaders = tree_leaves(loaders)
        loaders = loaders if len(loaders) == len(counts) else [None] * len(counts)
        self._loaders = [
            _LoaderState(DetectionEvaluator(**self._options), loader, count)
            for loader, count in zip(loaders, counts, strict=True)
        ]

    def _finish(self, stage: str, module: LightningModule) -> None:
        loaders, self._loaders = self._loaders, []
        self.results = [loader.compute() for loader in loaders]
        for i, curves in enumerate(self.results):
            best = curves.best_f1(self._f1_iou_threshold)
            values = curves.summary() | {"best_f1": best.f1, "best_f1_threshold": best.threshold}
            suffix = f"/dataloader_idx_{i}" if len(loaders) > 1 else ""
            for key, value in values.items():
                # The ranks agree. Lightning warns unless they sync, and a mean could round.
                module.log(
                    f"{stage}_{self._prefix}{key}{suffix}",
                    value,
                    prog_bar=key in ("map", "best_f1"),
                    sync_dist=True,
                    reduce_fx="max",
                    add_dataloader_idx=False,
                )


class _LoaderState:
    """One loader's epoch."""

    def __init__(self, evaluator: DetectionEvaluator, loader: Any, batches: float) -> None:
        self.evaluator, self.loader, self.batches = evaluator, loader, batches
        self.distributed = count_ranks(evaluator.process_group) > 1
        self.indices: list[Any] | None = None
        self.error: Exception | None = None

    def update(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        try:
            preds, targets, ids = _unpack(outputs, batch)
            ids = self._ids(targets, batch_idx) if ids is None else ids
            self.evaluator.update(preds, targets, ids)
        except Exception as error:
            # Leaving now would strand the other ranks in their next collective.
            if not self.distributed:
                raise
            self.error = self.error or error

    def compute(self) -> MetricCurves:
        def report() -> None:
            if self.error:
                raise self.error

        if self.distributed:
            gather(report, self.evaluator.process_group)
        return self.evaluator.compute()

    def _ids(self, targets: Any, batch_idx: int) -> list[Any] | None:
        if not isinstance(targets, Sequence) or not targets:
            return None
        images = [{}] * len(targets[0]) if torch.is_tensor(targets[0]) else targets
        own = [image.get("image_id") if isinstance(image, Mapping) else None for image in images]
        if all(image is not None for image in own):
            return None
        if self.indices is None:
            self.indices = replay_sampler(self.loader, self.batches, self.distributed)
        indices = self.indices[batch_idx] if batch_idx < len(self.indices) else []
        if len(indices) != len(own) or not all(isinstance(index, Integral) for index in indices):
            return None
        # As text, an index cannot clash with the id of another target, and still sorts by value.
        pairs = zip(own, indices, strict=True)
        return [f"index {index:012}" if image is None else image for image, index in pairs]


def _unpack(outputs: Any, batch: Any) -> tuple[Any, Any, Any]:
    """Predictions, targets and image ids."""
    if isinstance(outputs, Mapping):
        if outputs.keys() >= {"preds", "targets"}:
            return outputs["preds"], outputs["targets"], outputs.get("image_ids")
    elif isinstance(outputs, Sequence):
        if len(outputs) == 2 and isinstance(outputs[0], Detections | Sequence):
            return outputs[0], outputs[1], None
        if isinstance(batch, Sequence) and len(batch) == 2:
            return outputs, batch[1], None
    actual = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
    raise ValueError(
        "DetectionMetrics: the step must return (preds, targets), a dict of 'preds' and 'targets', "
        f"or just preds if the batch is (images, targets), got {actual}"
    )
