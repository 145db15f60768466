"""nms, nms_padded, detection_output and decode_boxes under the dispatcher, compile and export."""

import inspect
import io
import re

import numpy as np
import pytest
import torch
from torch.export import Dim

import torch_detops as detops
from tests import scenes
from tests.op_calls import CALLS

ops = torch.ops.torch_detops
# torch's own deprecations, met while it compiles.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def no_recompiles():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def head(batch=2, n=60, num_classes=5):
    """Offsets, logits and anchors."""
    rng = scenes.generator(n)
    offsets, logits = (torch.randn(batch, n, size, generator=rng) for size in (4, num_classes))
    return offsets, logits, scenes.one_pile(n, rng)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def required_arguments(name):
    offsets, logits, anchors = head()
    return {
        "nms": ((anchors, logits[0, :, 0], 0.5), {}),
        "nms_padded": ((anchors + offsets, logits[..., 0], 0.5), {"max_output": 7}),
        "detection_output": ((anchors + offsets, logits), {"max_detections": 7}),
        "decode_boxes": ((offsets, anchors), {}),
    }[name]


def all_arguments(name):
    offsets, logits, anchors = head()
    labels, variances, image_hw = logits.argmax(-1), anchors / 1000, torch.tensor([[90, 140]] * 2)
    decoding = {"box_format": "cxcywh", "max_log_scale": 0.1}
    selection = {"activation": "softmax", "background": 0, "top_k": 9, "level_sizes": [40, 20]}
    args, options = required_arguments(name)
    return {
        "nms": ((*args, labels[0]), {"score_threshold": 0.0, "max_output": 5}),
        "nms_padded": ((*args, labels - 1), options | {"score_threshold": 0.0}),
        "detection_output": (
            (offsets, logits.double(), anchors, variances, image_hw, labels > 0),
            options | decoding | selection,
        ),
        "decode_boxes": ((offsets.half(), anchors, variances, image_hw), decoding),
    }[name]


each_op = pytest.mark.parametrize("name", ["nms", "nms_padded", "detection_output", "decode_boxes"])


def as_list(result):
    return [result] if torch.is_tensor(result) else list(result)


def map_tensors(function, args):
    return tuple(function(arg) if torch.is_tensor(arg) else arg for arg in args)


@each_op
def test_raw_op_with_required_arguments_equals_the_function(name):
    args, options = required_arguments(name)
    raw, wrapped = getattr(ops, name), getattr(detops, name)
    assert_equal(as_list(raw(*args, **options)), as_list(wrapped(*args, **options)))


@each_op
@pytest.mark.parametrize("arguments", [required_arguments, all_arguments])
def test_opcheck(name, arguments):
    args, options = arguments(name)
    args = map_tensors(lambda arg: arg.clone().requires_grad_(arg.is_floating_point()), args)
    torch.library.opcheck(getattr(ops, name).default, args, options)


@pytest.mark.parametrize("name", ["nms_padded", "detection_output", "decode_boxes"])
@pytest.mark.parametrize("arguments", [required_arguments, all_arguments])
def test_meta_tensors(name, arguments):
    args, options = arguments(name)
    real = getattr(ops, name)(*args, **options)
    meta = getattr(ops, name)(*map_tensors(lambda arg: arg.to("meta"), args), **options)
    for ours, expected in zip(as_list(meta), as_list(real), strict=True):
        assert (ours.is_meta, ours.shape, ours.dtype) == (True, expected.shape, expected.dtype)


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autocast_changes_nothing(device, name, dtype):
    args, options = required_arguments(name)
    args = map_tensors(lambda arg: arg.to(device, dtype), args)
    widened = getattr(detops, name)(*map_tensors(torch.Tensor.float, args), **options)
    with torch.autocast(device.type):
        assert_equal(getattr(detops, name)(*args, **options), widened)


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (None, 2, None), (1, None, 0)], ids=str)
def test_vmap_of_nms_padded(device, in_dims):
    def suppress(boxes, scores, labels):
        return detops.nms_padded(boxes, scores, 0.5, max_output=40, labels=labels)

    offsets, logits, anchors = (tensor.to(device) for tensor in head(batch=6))
    stacks = [
        t.unflatten(0, (3, 2))
        for t in (anchors + 9 * offsets, logits[..., 0], logits.argmax(-1) - 1)
    ]
    inputs = [
        t[0] if dim is None else t.movedim(0, dim) for t, dim in zip(stacks, in_dims, strict=True)
    ]
    mapped = torch.vmap(suppress, in_dims)(*inputs)
    for i in range(3):
        sample = [t[0 if dim is None else i] for t, dim in zip(stacks, in_dims, strict=True)]
        assert_equal([tensor[i] for tensor in mapped], list(suppress(*sample)))


class FixedShapes(torch.nn.Module):
    """Every option that can follow the size of an input does."""

    def forward(self, offsets, logits, anchors, image):
        n, clip_hw = anchors.shape[0], image.shape[-2:]
        found = detops.detection_output(
            2 * offsets,
            logits,
            anchors,
            activation="sigmoid",
            score_threshold=0.5,
            clip_hw=clip_hw,
            top_k=n,
            level_sizes=[n - 3, 3],
            background=logits.shape[2] - 1,
            max_detections=10,
        )
        boxes = detops.decode_boxes(offsets, anchors, clip_hw=clip_hw)
        scores, labels = logits.max(-1)
        kept = detops.nms_padded(boxes, scores, 0.5, max_output=n, labels=labels, score_threshold=0)
        return found, boxes, kept


class VariableLength(torch.nn.Module):
    def forward(self, offsets, logits, anchors, image):
        scores, labels = logits[0].max(-1)
        best = detops.nms(anchors, scores, 0.5, labels=labels, score_threshold=0, max_output=10)
        return anchors[best], 2 * scores[detops.batched_nms(anchors, scores, labels, 0.3)]


def inputs_with(survivors, batch, n, num_classes, image_hw):
    offsets, logits, _ = head(batch, n, num_classes)
    logits = -logits.abs() - 1
    logits[:, :survivors, 0] *= -1
    return offsets, logits, scenes.disjoint(n, None), torch.zeros(image_hw)


VARIED_INPUTS = [
    inputs_with(50, 2, 60, 5, (70, 90)),
    inputs_with(0, 3, 75, 6, (80, 50)),
    inputs_with(1, 7, 130, 20, (33, 200)),
]
each_module = pytest.mark.parametrize(
    "module", [FixedShapes(), VariableLength()], ids=["fixed", "variable"]
)


@each_module
def test_inductor_compiles_one_graph_for_all_sizes_and_counts(module):
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for inputs in VARIED_INPUTS:
        assert_equal(compiled(*inputs), module(*inputs))


def test_a_recompile_would_be_noticed():
    compiled = torch.compile(FixedShapes(), backend="eager", dynamic=False)
    compiled(*VARIED_INPUTS[0])
    with pytest.raises(torch._dynamo.exc.RecompileError):
        compiled(*VARIED_INPUTS[1])


def test_compiled_backward_equals_eager():
    def loss(offsets, logits, anchors):
        options = {"activation": "softmax", "background": 0, "clip_hw": (90, 140)}
        found = detops.detection_output(offsets, logits, anchors, max_detections=9, **options)
        return (found.boxes.sum(-1) * found.scores).sum() + detops.decode_boxes(
            offsets, anchors
        ).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in [(2, 60, 5), (3, 7, 6)]:
        offsets, logits, anchors = head(*sizes)
        leaves = offsets.requires_grad_(), logits.requires_grad_()
        actual, expected = (
            torch.autograd.grad(f(*leaves, anchors), leaves) for f in (compiled, loss)
        )
        torch.testing.assert_close(actual, expected)


@each_module
@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(module, strict):
    size = Dim.AUTO
    shapes = [{0: size, 1: size}, {0: size, 1: size, 2: size}, {0: size}, {0: size, 1: size}]
    program = torch.export.export(module, VARIED_INPUTS[0], dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, archive := io.BytesIO())
    archive.seek(0)
    loaded = torch.export.load(archive).module()
    for inputs in VARIED_INPUTS:
        actual, expected = loaded(*inputs), module(*inputs)
        assert_equal(actual, expected)
        assert type(actual[0]) is type(expected[0])


def test_nms_honours_torch_function():
    (boxes, scores, threshold), _ = required_arguments("nms")
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watch():
        detops.nms(boxes, scores, threshold)
    detops.nms(boxes.as_subclass(Watched), scores, threshold)
    detops.nms(boxes, scores, threshold, labels=scores.as_subclass(Watched))
    assert seen.count(ops.nms.default) == 3
    graph = torch.fx.symbolic_trace(lambda b, s: detops.nms(b, s, threshold))
    assert_equal(graph(boxes, scores), detops.nms(boxes, scores, threshold))


@pytest.mark.parametrize(
    "name", [name for name in CALLS if not re.search("-|backward|pad_targets", name)]
)
def test_none_for_a_tensor_is_named(name):
    op, args, options = CALLS[name](0)
    arguments = inspect.signature(op).bind(*args, **options).arguments
    first = next(iter(arguments))
    with pytest.raises(ValueError, match=f"^{op.__name__}: {first} must be a tensor, got None$"):
        op(**arguments | {first: None})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_raw_op_in_a_frame_that_the_compiler_skips(requires_grad):
    offsets, _, anchors = head()

    def decode(offsets):
        for _ in range(2):
            torch._dynamo.graph_break()  # inside a loop, it leaves the whole frame to Python
            offsets = ops.decode_boxes(offsets, anchors) / 100
        return offsets

    results = []
    for function in decode, torch.compile(decode, backend="aot_eager"):
        boxes = function(offsets.requires_grad_(requires_grad))
        results.append(
            [boxes, *(torch.autograd.grad(boxes.sum(), offsets) if requires_grad else ())]
        )
    assert_equal(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"max_log_scale": np.log(2)},
        {"iou_threshold": torch.tensor(0.25)},
        {"max_detections": np.int64(4), "level_sizes": [np.int64(40), 20]},
        {"clip_hw": np.array([40, 50]), "variances": np.full(4, 0.5)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_numpy_options_compile_with_a_break(options):
    def detect(*inputs):
        return detops.detection_output(*inputs, **{"max_detections": 7} | options)

    with torch._dynamo.config.patch(error_on_recompile=False):
        assert_equal(torch.compile(detect, backend="aot_eager")(*head()), detect(*head()))
