"""Exact, fast PyTorch ops for all that surrounds an object detector."""

from torch.serialization import add_safe_globals as _add_safe_globals

from .coding import decode_boxes, encode_boxes
from .detection import Detections, detection_output
from .evaluation import CocoData, DetectionEvaluator, load_coco
from .isa import available_cpu_isas, get_cpu_isa, set_cpu_isa
from .loss import multibox_loss
from .memory import empty_cache
from .metrics import (
    BestF1,
    Matches,
    MetricCurves,
    detection_accumulate,
    detection_match,
    detection_metric_curves,
)
from .metrics.curves import Settings as _Settings
from .padding import pad_targets
from .priors import multibox_prior
from .suppression import batched_nms, nms, nms_padded
from .targets import Targets, multibox_target

# They hold only tensors and plain values, so torch.load may open them by default.
_add_safe_globals([BestF1, Detections, Matches, MetricCurves, _Settings, Targets])

__all__ = [
    "BestF1",
    "CocoData",
    "DetectionEvaluator",
    "Detections",
    "Matches",
    "MetricCurves",
    "Targets",
    "available_cpu_isas",
    "batched_nms",
    "decode_boxes",
    "detection_accumulate",
    "detection_match",
    "detection_metric_curves",
    "detection_output",
    "empty_cache",
    "encode_boxes",
    "get_cpu_isa",
    "load_coco",
    "multibox_loss",
    "multibox_prior",
    "multibox_target",
    "nms",
    "nms_padded",
    "pad_targets",
    "set_cpu_isa",
]
