"""multibox_loss against torchvision, and against its definition in float64."""

import functools
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.ssd import SSD

import torch_detops as detops
from tests import backends, scenes, target_scenes
from tests.detection_scenes import FLOATS, MEMORY_LAYOUTS


def predictions(batch, count, classes, device, dtype=torch.float32):
    values = torch.randn(batch, count, 4 + classes, generator=scenes.generator(0))
    return [part.to(device, dtype).requires_grad_() for part in values.split([4, classes], -1)]


def test_loss_and_gradients_equal_torchvision(device):
    anchors, images = target_scenes.ssd300_anchors(), target_scenes.random_targets([4, 15], 300, 21)
    ours, theirs = (predictions(2, len(anchors), 21, where) for where in (device, "cpu"))
    inputs = [tensor.to(device) for tensor in (anchors, *detops.pad_targets(images))]
    targets = detops.multibox_target(*inputs, ours[1], negative_ratio=3, **target_scenes.SSD)
    losses = detops.multibox_loss(*ours, targets)

    model = SimpleNamespace(box_coder=BoxCoder((10, 10, 5, 5)), neg_to_pos_ratio=3)
    outputs = {"bbox_regression": theirs[0], "cls_logits": theirs[1]}
    matches = target_scenes.torchvision_matches(anchors, images, target_scenes.SSD)
    expected = SSD.compute_loss(model, images, outputs, [anchors] * 2, matches)
    expected = expected["bbox_regression"], expected["classification"]
    torch.testing.assert_close(losses, expected, check_device=False)
    grads = torch.autograd.grad(sum(losses), ours), torch.autograd.grad(sum(expected), theirs)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-7, check_device=False)


@pytest.mark.parametrize(("batch", "count"), [(2, 3), (0, 3), (2, 0)])
@pytest.mark.parametrize("min_negatives", [0, 2])
def test_loss_without_objects(device, batch, count, min_negatives):
    offsets, _ = predictions(batch, count, 4, device)
    logits = torch.zeros(batch, count, 4, device=device, requires_grad=True)
    inputs = torch.ones(count, 4), torch.zeros(batch, 0, 4), torch.zeros(batch, 0).long()
    targets = detops.multibox_target(
        *(t.to(device) for t in inputs), logits, negative_ratio=3, min_negatives=min_negatives
    )
    loc_loss, cls_loss = detops.multibox_loss(offsets, logits, targets)
    assert loc_loss.item() == 0
    assert cls_loss.item() == pytest.approx(batch * min(count, min_negatives) * math.log(4))
    (loc_loss + cls_loss).backward()
    assert not offsets.grad.any() and logits.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("background", "ignore_label"), [(0, -1), (2, 255), (2, 1), (0, 0)])
def test_loss_counts_the_right_anchors_whatever_the_labels(device, dtype, background, ignore_label):
    anchors = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 4], [20, 20, 30, 30]], device=device)
    labels = torch.ones(1, 1, dtype=torch.int64, device=device)
    options = {"neg_iou": 0.3, "background": background, "ignore_label": ignore_label}
    targets = detops.multibox_target(anchors, anchors[None, :1], labels, **options)
    offsets = anchors.new_tensor([[[0.5, -3, 0, 0], [math.nan] * 4, [math.inf] * 4]], dtype=dtype)
    logits = anchors.new_tensor([[[0, 1, 2], [math.nan] * 3, [3, 0, 1]]], dtype=dtype)
    with torch.autocast(device.type):
        loc_loss, cls_loss = detops.multibox_loss(offsets.requires_grad_(), logits, targets)
    assert loc_loss.dtype == cls_loss.dtype == torch.promote_types(dtype, torch.float32)
    log_p = logits[0].double().log_softmax(1)
    assert loc_loss.item() == 0.125 + 2.5
    assert cls_loss.item() == pytest.approx(-(log_p[0, 1] + log_p[2, background]).item())
    assert torch.autograd.grad(loc_loss, offsets)[0].flatten().tolist() == [0.5, -1] + [0] * 10


@pytest.mark.parametrize(
    ("offsets", "logits", "message"),
    [
        (
            torch.ones(1, 3, 1),
            torch.ones(1, 3, 2),
            r"loc_preds .* \[B=1, A=3, 4\], got \[1, 3, 1\]",
        ),
        (
            torch.ones(1, 3, 4),
            torch.ones(1, 2, 3),
            r"cls_logits .* \[B=1, A=3, C\], got \[1, 2, 3\]",
        ),
        (
            torch.ones(1, 3, 4),
            torch.ones(1, 3, 2).int(),
            r"cls_logits must be floating, got .*int32",
        ),
    ],
)
def test_bad_predictions_are_named(offsets, logits, message):
    targets = detops.multibox_target(torch.ones(3, 4), torch.ones(1, 0, 4), torch.ones(1, 0).long())
    with pytest.raises(ValueError, match=f"^multibox_loss: {message}"):
        detops.multibox_loss(offsets, logits, targets)


def random_case(seed):
    pick, rng = scenes.picker(seed), scenes.generator(seed)
    classes = pick([1, 2, 3, 4, 7, 8, 15, 16, 17, 33, 81])
    shape = pick([0, 1, 1, 3, 3]), pick([0, 1, 15, 17, 1023, 1024, 1025, 2100])
    ignored = torch.rand(shape, generator=rng) < pick([0, 0.05, 0.9, 1])
    matched = torch.randint(-1, 2, shape, generator=rng).masked_fill(ignored, -2)
    labels = torch.randint(classes, shape, generator=rng).masked_fill(ignored, -7)
    offsets, loc_target = torch.randn(2, *shape, 4, generator=rng)
    logits = pick([1e-3, 1, 40]) * torch.randn(*shape, classes, generator=rng) + pick([0, 500])
    offsets[matched < 0], logits[ignored] = math.nan, math.inf
    integers = pick([torch.int64, torch.int64, torch.int32])
    targets = labels.to(integers), loc_target, matched.to(integers), (matched >= 0).sum(1)
    return offsets.to(pick(FLOATS)), logits.to(pick(FLOATS)), detops.Targets(*targets)


def definition(offsets, logits, targets):
    positive, counted = targets.matched_gt >= 0, targets.matched_gt != -2
    errors = (offsets.double() - targets.loc_target)[positive].abs()
    own = (
        logits.double()[counted].log_softmax(1).gather(1, targets.cls_target[counted, None].long())
    )
    sums = torch.where(errors < 1, errors**2 / 2, errors - 0.5).sum(), -own.sum()
    return [total / max(1, positive.sum()) for total in sums]


def with_gradients(function, offsets, logits, targets, **options):
    inputs = offsets.detach().requires_grad_(), logits.detach().requires_grad_()
    losses = function(*inputs, targets)
    return *losses, *torch.autograd.grad(3 * losses[0] - losses[1] / 2, inputs, **options)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.seeded
def test_random_cases_equal_the_definition(device, create_graph):
    for seed in range(80):
        offsets, logits, targets = case = random_case(seed)
        layout = scenes.picker(seed)(list(MEMORY_LAYOUTS.values()))
        offsets, logits, *targets = (
            layout(t.to(device)) if t.dim() > 1 else t.to(device)
            for t in (offsets, logits, *targets)
        )
        ours = with_gradients(
            detops.multibox_loss, offsets, logits, targets, create_graph=create_graph
        )
        for actual, expected in zip(ours, with_gradients(definition, *case), strict=True):
            info = torch.finfo(actual.dtype)
            rtol = 2 * info.eps if info.bits == 16 else 100 * info.eps
            floor = max(min(rtol, 1e-6) / max(1, case[2].num_pos.sum()), info.tiny * info.eps)
            if actual.dim() == 0:
                floor *= case[2].matched_gt.numel()
            torch.testing.assert_close(
                actual.cpu().double(), expected.double(), rtol=rtol, atol=float(floor)
            )


def test_same_bits_on_every_instruction_set_layout_and_thread_count(set_threads):
    for seed in range(40):
        offsets, logits, targets = random_case(seed)
        expected = with_gradients(detops.multibox_loss, offsets, logits, targets)
        variants = zip(itertools.cycle(detops.available_cpu_isas()), MEMORY_LAYOUTS.values())
        for threads, (isa, layout) in enumerate(variants):
            set_threads(1 + threads % 3)
            with backends.use(isa, seed=""):
                ours = with_gradients(detops.multibox_loss, offsets, layout(logits), targets)
            backends.assert_same_tensors(ours, expected)


@pytest.mark.cuda_only
def test_cuda_has_the_cpus_gradients(device):
    """The losses are added in another order, in float64."""
    for seed in range(40):
        case = random_case(seed)
        with backends.cpu_kernels():
            expected = with_gradients(detops.multibox_loss, *case)
        ours = with_gradients(detops.multibox_loss, *backends.moved(case, device))
        backends.assert_same_tensors(ours[2:], expected[2:])
        for actual, loss in zip(ours[:2], expected[:2], strict=True):
            assert actual.item() == pytest.approx(
                loss.item(), max(torch.finfo(loss.dtype).eps, 1e-13)
            )


@pytest.mark.parametrize("classes", [65, 256, 257, 1203, 17_000])
def test_many_classes_equal_the_definition(device, classes):
    offsets, logits = predictions(2, 9, classes, device)
    rows = torch.arange(18).view(2, 9)
    matched = rows % 3 - 2
    targets = detops.Targets(
        rows * 997 % classes, torch.ones(2, 9, 4), matched, torch.tensor([3, 3])
    )
    ours = with_gradients(detops.multibox_loss, offsets, logits, backends.moved(targets, device))
    expected = with_gradients(definition, offsets.cpu(), logits.cpu(), targets)
    for actual, value in zip(ours, expected, strict=True):
        torch.testing.assert_close(actual.cpu(), value.float(), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_gradients_are_rounded_like_torchs(device, dtype):
    """Each gradient here is the weight times an error of at most 1."""
    errors = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, -1, 4).to(device)
    labels = torch.zeros(errors.shape[:2], dtype=torch.int64, device=device)
    targets = labels, errors.new_zeros(errors.shape).float(), labels, labels[:, 0] + 1
    for weight in 0.5, 1.5, 0.3, 70_000, math.inf:
        offsets = errors.clone().requires_grad_()
        loss = detops.multibox_loss(offsets, errors, targets)[0]
        (grad,) = torch.autograd.grad(loss, offsets, loss.new_tensor(weight))
        backends.assert_same_tensors(grad, (weight * errors.float().clamp(-1, 1)).to(dtype))


def class_gradients(logits):
    """For rows that are all of class 0, with one positive among them."""
    labels = torch.zeros_like(logits[None, :, 0], dtype=torch.int64)
    offsets = logits.new_zeros(1, len(logits), 4)
    targets = labels, offsets, labels - 1, labels[:, 0] + 1
    loss = detops.multibox_loss(offsets, logits.requires_grad_()[None], targets)[1]
    return loss, torch.autograd.grad(loss, logits)[0]


def test_small_probabilities_keep_their_precision(device):
    gaps = torch.linspace(-87, 0, 200_001, device=device)
    _, grad = class_gradients(torch.stack([torch.zeros_like(gaps), gaps], 1))
    errors = (grad[:, 1] / gaps.double().sigmoid() - 1).abs()
    assert (errors <= (3 - gaps) / 2**23).all()


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min, -1e4, -104.0])
def test_a_masked_class_gets_no_gradient(device, masked):
    loss, grad = class_gradients(torch.tensor([[0, masked, 0]], device=device))
    assert loss.item() == pytest.approx(math.log(2))
    assert grad.tolist() == [[-0.5, 0, 0.5]]


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_diverged_logit_shows_in_the_loss_and_gradient(device, bad):
    loss, grad = class_gradients(torch.tensor([[0, bad, 200]], device=device))
    assert loss.isnan() and grad.isnan().all()


def small_case():
    anchors = scenes.one_pile(6, scenes.generator(0))
    options = {"pos_iou": 0.9, "neg_iou": 0.4}
    targets = detops.multibox_target(
        anchors, anchors[None, :2] + 1, torch.ones(1, 2).long(), **options
    )
    return *predictions(1, 6, 3, "cpu", torch.float64), targets


def test_second_derivatives_forward_mode_and_vmap():
    offsets, logits, targets = small_case()
    loss = functools.partial(detops.multibox_loss, targets=targets)
    assert torch.autograd.gradcheck(loss, (offsets, logits), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, (offsets, logits))
    mapped = torch.vmap(loss)(offsets[None], logits[None])
    torch.testing.assert_close([one[0] for one in mapped], list(loss(offsets, logits)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("which", [0, 1])
def test_one_loss_alone_has_its_gradients(which, compiled):
    offsets, logits, targets = small_case()
    loss = detops.multibox_loss
    grads = [
        torch.autograd.grad(
            function(offsets, logits, targets)[which], (offsets, logits), materialize_grads=True
        )
        for function in (torch.compile(loss, fullgraph=True) if compiled else loss, definition)
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("which", [0, 1])
def test_an_unused_loss_or_frozen_head_gets_no_gradient(device, which, create_graph):
    *preds, targets = backends.moved(small_case(), device)
    expected = torch.autograd.grad(definition(*preds, targets)[which], preds[which])[0]
    loss = detops.multibox_loss(*preds, targets)[which]
    grads = torch.autograd.grad(loss, preds, allow_unused=True, create_graph=create_graph)
    assert grads[1 - which] is None
    torch.testing.assert_close(grads[which], expected)
    preds[1 - which] = preds[1 - which].detach()
    total = sum(detops.multibox_loss(*preds, targets))
    (grad,) = torch.autograd.grad(total, preds[which], create_graph=create_graph)
    torch.testing.assert_close(grad, expected)


def test_targets_from_inference_mode(device):
    case = backends.moved(small_case(), device)
    with torch.inference_mode():
        targets = [tensor.clone() for tensor in case[2]]
    ours = with_gradients(detops.multibox_loss, *case[:2], targets)
    backends.assert_same_tensors(ours, with_gradients(detops.multibox_loss, *case))


def test_second_derivatives_under_hooks_of_logits_that_derive_from_the_offsets():
    offsets, _, targets = small_case()
    results = []
    for loss in detops.multibox_loss, definition:
        with torch.autograd.graph.save_on_cpu():
            total = sum(loss(offsets, offsets[..., :3].square(), targets))
            (grad,) = torch.autograd.grad(total, offsets, create_graph=True)
            results.append((grad, *torch.autograd.grad(grad.square().sum(), offsets)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "pack",
    [torch.Tensor.bfloat16, lambda x: x.bfloat16().to(x.dtype), lambda x: x.mT.contiguous().mT],
    ids=["narrowed", "rounded", "transposed"],
)
def test_saved_tensor_hooks_give_the_gradients_of_what_they_return(pack):
    offsets, logits = predictions(2, 500, 21, "cpu")
    labels = torch.zeros(2, 500, dtype=torch.int64)
    targets = detops.Targets(labels, torch.zeros(2, 500, 4), labels - 1, torch.ones(2).long())
    logits = logits + 12 * (torch.arange(21) == 0)
    hooks = lambda x: pack(x) if x.dim() == 3 else x, lambda x: x
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        loss = detops.multibox_loss(offsets, logits, targets)[1]
    packed = pack(logits.detach()).requires_grad_()
    (expected,) = torch.autograd.grad(detops.multibox_loss(offsets, packed, targets)[1], packed)
    assert torch.equal(torch.autograd.grad(loss, logits)[0], expected.float())


def test_checkpointing():
    def checkpointed(*inputs):
        return checkpoint(detops.multibox_loss, *inputs, use_reentrant=False)

    results = (with_gradients(loss, *small_case()) for loss in (checkpointed, detops.multibox_loss))
    backends.assert_same_tensors(*results)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_names_no_private_op():
    offsets, logits, targets = small_case()
    trace = torch.jit._trace.trace  # torch 2.16 keeps the tracer, but not its public name
    traced = trace(lambda *x: detops.multibox_loss(*x, targets), (offsets, logits))
    assert "torch_detops::" not in str(traced.graph)
    torch.testing.assert_close(traced(offsets, logits), tuple(definition(offsets, logits, targets)))


def test_opcheck():
    offsets, logits, targets = small_case()
    torch.library.opcheck(
        torch.ops.torch_detops._multibox_loss_forward, (offsets, logits, *targets)
    )


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_label_that_is_no_column_is_named(label):
    offsets, logits, targets = small_case()
    targets.cls_target[0, 1], targets.cls_target[0, 2:] = label, -5
    message = f"^multibox_loss: cls_target must be one of the 3 columns .*, got {label}$"
    with pytest.raises(ValueError, match=message):
        detops.multibox_loss(offsets, logits, targets)


@pytest.mark.skipif(not backends.EMULATED, reason="an assertion ends the process's use of its GPU")
@pytest.mark.cuda_only
@pytest.mark.parametrize("label", [3, -1, 2**32])
def test_a_label_that_is_no_column_asserts(device, label):
    offsets, logits, targets = small_case()
    targets.cls_target[0, 1] = label
    with pytest.raises(RuntimeError, match="cls_target must be one of the columns"):
        detops.multibox_loss(offsets, logits, targets)
