"""Describes and compares `Detections`. Unlike the peers, this needs only torch and NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import torch_detops as detops


def found(result: detops.Detections) -> str:
    return f"{int(result.counts.sum())} found"


def same_scores(ours: detops.Detections, theirs: Sequence[Any]) -> bool:
    """For peers that break ties at the cut in their own way: each image's scores, in any order."""
    return all(
        len(scores) == len(image["scores"])
        and np.allclose(np.sort(np.asarray(scores))[::-1], image["scores"], rtol=0, atol=1e-6)
        for image, scores in zip(ours.to_list(), theirs, strict=True)
    )
