"""A few calls of every op, which between them take each of its main paths on CUDA.

Each is made from a seed, which changes the values but not the shapes.
"""

from functools import partial

import torch

import torch_detops as detops
from tests import backends, metric_scenes, scenes, target_scenes

SOFTMAX = {"activation": "softmax", "background": 0, "score_threshold": 0.01}


def nms(n, seed):
    return detops.nms, [*scenes.scene("clustered", n, seed), 0.5], {}


def nms_padded(images, n, max_output, seed):
    boxes, scores = scenes.scene("clustered", images * n, seed)
    options = {"labels": torch.arange(images * n).view(images, n) % 2, "max_output": max_output}
    return detops.nms_padded, [boxes.view(images, n, 4), scores.view(images, n), 0.5], options


def heads(n, num_classes, seed):
    rng = scenes.generator(seed)
    offsets, logits = (torch.randn(2, n, size, generator=rng) for size in (4, num_classes))
    return offsets, logits, scenes.clustered(n, rng)


def detection_output(options, seed, dtype=torch.float32, shape=(700, 6)):
    options = SOFTMAX | options
    return detops.detection_output, [head.to(dtype) for head in heads(*shape, seed)], options


def detection_output_backward(seed):
    inputs = heads(300, 20, seed)
    with backends.cpu_kernels():
        found = detops.detection_output(*inputs, max_detections=3000, **SOFTMAX)
    grads = [torch.randn(out.shape, generator=scenes.generator(seed)) for out in found[:2]]
    options = ["xyxy", "center_size", [0.1, 0.1, 0.2, 0.2], 0.1, [400, 500], "softmax"]
    arguments = [*grads, *inputs, None, None, *found[1:4], *options]
    return torch.ops.torch_detops._detection_output_backward, arguments, {}


def decode_boxes(seed):
    offsets, _, anchors = heads(300, 1, seed)
    return detops.decode_boxes, [offsets, anchors], {"clip_hw": torch.tensor([[400, 500]] * 2)}


def encode_boxes(seed):
    offsets, _, anchors = heads(300, 1, seed)
    return detops.encode_boxes, [anchors + offsets, anchors], {}


def coding_backward(seed):
    offsets, grad, anchors = heads(300, 4, seed)
    options = [False, "xyxy", "center_size", [0.1, 0.1, 0.2, 0.2], 0.1, [400, 500]]
    return (
        torch.ops.torch_detops._coding_backward,
        [grad, offsets, anchors, None, None, *options],
        {},
    )


def multibox_target(options, seed, dtype=torch.float32):
    anchors = target_scenes.ssd300_anchors()[::4].clone()
    truth = detops.pad_targets(target_scenes.random_targets([40, 3], 300, 6, seed))
    logits = heads(len(anchors), 6, seed)[1].to(dtype) if "negative_ratio" in options else None
    return detops.multibox_target, [anchors, *truth, logits], options


def pad_targets(seed):
    images = target_scenes.random_targets([2, 9, 5] * 7, 300, seed=seed)
    return detops.pad_targets, [images], {}


def multibox_loss(seed):
    _, (anchors, boxes, labels, logits), _ = multibox_target({"negative_ratio": 3}, seed)
    with backends.cpu_kernels():
        targets = detops.multibox_target(anchors, boxes, labels, logits, negative_ratio=3)
    return detops.multibox_loss, [heads(len(anchors), 1, seed)[0], logits, targets], {}


def loss_gradients(*inputs):
    terms = torch.ops.torch_detops._multibox_loss_forward(*inputs[:6])[2]
    return torch.ops.torch_detops._multibox_loss_backward(*inputs[:6], terms, *inputs[6][:, 0])


def multibox_loss_backward(seed):
    _, (offsets, logits, targets), _ = multibox_loss(seed)
    weights = torch.rand(2, 1, generator=scenes.generator(seed))
    return loss_gradients, [offsets, logits.half(), *targets, weights], {}


def detection_match(images, options, seed):
    return detops.detection_match, [], metric_scenes.dataset(seed, images) | options


def detection_accumulate(options, seed):
    scene = metric_scenes.dataset(seed)
    with backends.cpu_kernels():
        matches = detops.detection_match(**scene)
    predictions = [scene[key] for key in metric_scenes.PRED_KEYS[1:]]
    return detops.detection_accumulate, [*predictions, *matches], options


def detection_metric_curves(seed):
    return detops.detection_metric_curves, [], metric_scenes.dataset(seed, 40, 4, 600, 6000)


CALLS = {
    "nms": partial(nms, 1100),
    "nms_padded": partial(nms_padded, 3, 300, 50),
    "nms_padded-sort": partial(nms_padded, 2, 6000, 2000),
    "nms_padded-tree": partial(nms_padded, 1, 33_000, 9000),
    "detection_output": partial(detection_output, {"max_detections": 600, "top_k": 400}),
    "detection_output-eta": partial(
        detection_output,
        {"max_detections": 99, "iou_threshold": 0.7, "eta": 0.9, "max_per_class": 15},
    ),
    "detection_output-sort": partial(detection_output, {"max_detections": 3000, "top_k": 400}),
    "detection_output-float64": partial(
        detection_output, {"max_detections": 600}, dtype=torch.float64
    ),
    "detection_output-classes": partial(
        detection_output, {"max_detections": 99}, dtype=torch.float16, shape=(60, 400)
    ),
    "_detection_output_backward": detection_output_backward,
    "decode_boxes": decode_boxes,
    "encode_boxes": encode_boxes,
    "_coding_backward": coding_backward,
    "multibox_target-mining": partial(multibox_target, {"negative_ratio": 3}),
    "multibox_target-double": partial(multibox_target, {"negative_ratio": 3}, dtype=torch.float64),
    "multibox_target-best_anchor": partial(multibox_target, target_scenes.SSD),
    "multibox_target-all_best": partial(multibox_target, target_scenes.RETINANET),
    "_pad_targets": pad_targets,
    "_multibox_loss_forward": multibox_loss,
    "_multibox_loss_backward": multibox_loss_backward,
    "detection_match": partial(detection_match, 12, {}),
    "detection_match-crowded": partial(
        detection_match, 1, {"iou_thresholds": [k / 20 for k in range(17)], "max_det": 30}
    ),
    "detection_accumulate": partial(detection_accumulate, {"rank_curves": True}),
    "detection_accumulate-exact": partial(
        detection_accumulate,
        {
            "max_dets": [1, 3, 10, 100],
            "recall_thresholds": None,
            "score_thresholds": [k / 300 for k in range(300)],
        },
    ),
    "detection_metric_curves": detection_metric_curves,
}
