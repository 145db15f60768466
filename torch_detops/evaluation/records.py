"""What an evaluator remembers of its images, and how such memories combine."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batches import ImageId, nonempty_on, refuse


class Record(NamedTuple):
    """Matched images. Rows lie along the last dimension; `*_images` index `image_ids`."""

    image_ids: list[ImageId | None]
    pred_images: Tensor
    pred_scores: Tensor
    pred_labels: Tensor
    pred_outcome: Tensor  # [S, T, P]
    pred_rank: Tensor
    gt_images: Tensor
    gt_labels: Tensor
    gt_counted: Tensor  # [S, G]: whether it adds to num_gt

    @staticmethod
    def empty(ranges: int, thresholds: int) -> "Record":
        def rows(dtype: torch.dtype, *leading: int) -> Tensor:
            return torch.empty(*leading, 0, dtype=dtype, device="cpu")

        return Record(
            [],
            *(rows(torch.int32), rows(torch.float32), rows(torch.int32)),
            *(rows(torch.uint8, ranges, thresholds), rows(torch.int32)),
            *(rows(torch.int32), rows(torch.int32), rows(torch.bool, ranges)),
        )

    def to(self, device: torch.device | str) -> "Record":
        return Record(self.image_ids, *(tensor.to(device) for tensor in self[1:]))

    def select(self, side: str, rows: Tensor) -> "Record":
        """With only these rows of the "pred" or "gt" tensors."""
        names = [name for name in self._fields if name.startswith(side)]
        chosen: dict[str, Any] = {name: getattr(self, name)[..., rows] for name in names}
        return self._replace(**chosen)

    def label_range(self) -> tuple[int, int]:
        """(0, -1) if there are no rows."""
        labels = torch.cat([self.pred_labels, self.gt_labels])
        return tuple(torch.stack(labels.aminmax()).tolist()) if len(labels) else (0, -1)


def concatenate(records: Sequence[Record], empty: Record) -> Record:
    """Fresh tensors, on the device of `empty`."""
    starts = accumulate((len(record.image_ids) for record in records), initial=0)
    shifted = [
        record._replace(pred_images=record.pred_images + start, gt_images=record.gt_images + start)
        for record, start in zip(records, starts, strict=False)
    ]
    tensors = (
        torch.cat(nonempty_on(nothing.device, parts) or [nothing], -1)
        for nothing, *parts in list(zip(empty, *shifted, strict=True))[1:]
    )
    return Record([image for record in records for image in record.image_ids], *tensors)


def sorted_ids(ids: Any) -> list[Any]:
    """Each id once, in the order that breaks ties between scores: numbers, then strings."""
    unique = set(ids)
    strings = {image for image in unique if isinstance(image, str)}
    return sorted(unique - strings) + sorted(strings)


def in_id_order(record: Record) -> Record:
    """The first copy of each image, by id. If any id is missing, the order of arrival stands."""
    ids = record.image_ids
    if None in ids or (ordered := sorted_ids(ids)) == ids:
        return record
    unclaimed = {image: position for position, image in enumerate(ordered)}
    positions = record.pred_images.new_tensor([unclaimed.pop(image, -1) for image in ids])
    record = record._replace(
        image_ids=ordered,
        pred_images=positions[record.pred_images],
        gt_images=positions[record.gt_images],
    )
    for side in ("pred", "gt"):
        images, rows = getattr(record, f"{side}_images").sort(stable=True)
        record = record.select(side, rows[images >= 0])
    return record


def read_record(state: Any, empty: Record) -> Record:
    """Checks that `state` holds a record that is laid out like `empty`."""
    ids = state.get("image_ids")
    if not isinstance(ids, list) or any(type(image) not in (int, str, type(None)) for image in ids):
        refuse("state['image_ids']", "be a list of integers, strings or None", f"{ids!r:.60}")
    sizes: dict[str, int] = {}
    for name, model in zip(Record._fields[1:], empty[1:], strict=True):
        tensor = state.get(name)
        if not isinstance(tensor, Tensor):
            refuse(f"state['{name}']", "be a tensor", type(tensor).__name__)
        rows = sizes.setdefault(name.split("_")[0], tensor.numel())
        expected = f"{model.dtype} {[*model.shape[:-1], rows]}"
        actual = f"{tensor.dtype} {list(tensor.shape)}"
        if expected != actual.replace("float64", "float32"):
            refuse(f"state['{name}']", f"be {expected}", actual)
        if name.endswith("images") and ((tensor < 0) | (tensor >= len(ids))).any():
            refuse(f"state['{name}']", f"lie in [0, {len(ids)})", "values outside")
    record = Record(*(state[name] for name in Record._fields))
    return concatenate([record], empty.to(record.pred_scores.device))
