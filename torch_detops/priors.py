"""Anchors for a feature map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_ANCHORS = 2**28
_WORTH_GROUPING = 2**13


def _require(holds: bool, name: str, expected: str, actual: object) -> None:
    if not holds:
        raise ValueError(f"multibox_prior: {name} must {expected}, got {actual}")


def _positive(numbers: Sequence[float]) -> bool:
    return all(0 < number < math.inf for number in numbers)


def multibox_prior(
    feature_hw: Sequence[int],
    image_hw: Sequence[float],
    sizes: Sequence[float],
    ratios: Sequence[float] = (1.0,),
    *,
    device: torch.device | str | None = None,
) -> Tensor:
    """The anchors of one feature map, in the order of MXNet's `MultiBoxPrior`.

    Cells come row by row. Each has one box per size at the first ratio, then one per further ratio
    at the first size: `len(sizes) + len(ratios) - 1` boxes on the cell's centre, not clipped. That
    is the order of a convolution's output after `permute(0, 2, 3, 1)`.

    Args:
        feature_hw: The map's (height, width), in cells.
        image_hw: The image's (height, width), in pixels.
        sizes: Square roots of the areas, in pixels.
        ratios: Widths over heights.

    Returns:
        float32 [A, 4] as (x1, y1, x2, y2), in pixels.

    >>> multibox_prior((1, 2), (32, 64), sizes=[16], ratios=[1, 4])
    tensor([[ 8.,  8., 24., 24.],
            [ 0., 12., 32., 20.],
            [40.,  8., 56., 24.],
            [32., 12., 64., 20.]])
    """
    lists = {"feature_hw": feature_hw, "image_hw": image_hw, "sizes": sizes, "ratios": ratios}
    for name, numbers in lists.items():
        _require(hasattr(numbers, "__len__"), name, "be a sequence of numbers", numbers)
    whole = len(feature_hw) == 2 and all(side >= 0 and side % 1 == 0 for side in feature_hw)
    _require(whole, "feature_hw", "be 2 whole numbers (height, width), at least 0", feature_hw)
    valid = len(image_hw) == 2 and _positive(image_hw)
    _require(valid, "image_hw", "be 2 positive, finite numbers (height, width)", image_hw)
    for name, numbers in ("sizes", sizes), ("ratios", ratios):
        valid = len(numbers) > 0 and _positive(numbers)
        _require(valid, name, "be one or more positive, finite numbers", numbers)

    sizes, ratios = [float(size) for size in sizes], [float(ratio) for ratio in ratios]
    shapes = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    rows, columns = feature_hw
    count = max(rows, 1) * max(columns, 1) * len(shapes)
    _require(count <= _MAX_ANCHORS, "the number of anchors", f"be at most {_MAX_ANCHORS}", count)

    # Columns give (x1, 0, x2, 0) and rows (0, y1, 0, y2), in float64, so that a corner is rounded
    # once. Only their sum has the size of the result.
    halves = [(size * ratio**0.5 / 2, size * ratio**-0.5 / 2) for size, ratio in shapes]
    x_step, y_step = image_hw[1] / max(columns, 1), image_hw[0] / max(rows, 1)
    x, y = x_step / 2, y_step / 2
    x_offsets, y_offsets, x_steps, y_steps = torch.tensor(
        [
            [corner for half, _ in halves for corner in (x - half, 0, x + half, 0)],
            [corner for _, half in halves for corner in (0, y - half, 0, y + half)],
            [x_step, 0] * (2 * len(shapes)),
            [0, y_step] * (2 * len(shapes)),
        ],
        dtype=torch.float64,
        device=device,
    ).unbind()

    def corners(cells: int, offsets: Tensor, steps: Tensor) -> Tensor:
        places = torch.arange(cells, dtype=torch.float64, device=device)
        return (torch.outer(places, steps) + offsets).float()

    across, down = corners(columns, x_offsets, x_steps), corners(rows, y_offsets, y_steps)
    if len(shapes) == 1 and not torch.compiler.is_compiling() and count >= _WORTH_GROUPING:
        group = math.gcd(int(columns), 8)  # torch adds lines of four numbers slowly
        across, down = across.view(-1, 4 * group), torch.cat([down] * group, 1)
    return (across + down.unsqueeze(1)).view(-1, 4)
