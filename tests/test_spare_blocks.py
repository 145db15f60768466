"""Large CPU outputs take over the memory of earlier ones, and never that of a live tensor."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_detops as detops
from tests import backends
from tests.memory import allocated_bytes

MIB = 2**20
CLASSES = 1024
needs_recycling = pytest.mark.skipif(torch.__version__ < "2.11", reason="no torch_from_blob")


@pytest.fixture(autouse=True)
def no_spares():
    detops.empty_cache()


def gradient(mebibytes, anchor=0):
    """Of a loss in which only one anchor counts, so that nearly all of it must be cleared."""
    count = mebibytes * MIB // (4 * CLASSES)
    logits = torch.zeros(()).expand(1, count, CLASSES).requires_grad_()
    matched = torch.full((1, count), -2)
    matched[0, anchor] = -1
    offsets = torch.zeros(1, count, 4)
    targets = torch.zeros_like(matched), offsets, matched, torch.ones(1)
    return torch.autograd.grad(detops.multibox_loss(offsets, logits, targets)[1], logits)[0]


def assert_is_gradient(grad, anchor=0):
    assert grad[0, anchor].tolist() == [1 / CLASSES - 1] + [1 / CLASSES] * (CLASSES - 1)
    assert grad.count_nonzero() == CLASSES


@needs_recycling
@pytest.mark.parametrize("mebibytes", [5, 40])
def test_a_freed_output_is_reused_and_overwritten(mebibytes):
    address = gradient(mebibytes).fill_(7).data_ptr()
    others = [torch.empty(mebibytes * MIB // 4) for _ in range(3)]
    grad = gradient(mebibytes)
    assert grad.data_ptr() == address not in [other.data_ptr() for other in others]
    assert_is_gradient(grad)


@pytest.mark.parametrize("isa", detops.available_cpu_isas())
@pytest.mark.parametrize("count", [30_001, 210_001], ids=["5 MB", "34 MB"])
def test_a_large_gradient_is_cleared_between_rows_at_any_alignment(isa, count):
    classes = 81
    logits = torch.zeros((), dtype=torch.bfloat16).expand(1, count, classes).requires_grad_()
    offsets, matched = torch.zeros(1, count, 4), torch.full((1, count), -2)
    matched[0, 5::1009] = matched[0, 4096:4500] = matched[0, 4600:4700] = -1
    targets = torch.zeros_like(matched), offsets, matched, torch.ones(1)
    with backends.use(isa, seed=""):
        for _ in range(2):
            (grad,) = torch.autograd.grad(detops.multibox_loss(offsets, logits, targets)[1], logits)
            assert torch.equal(grad.count_nonzero(2), classes * (matched == -1))
            grad.fill_(7)
            del grad


@pytest.mark.parametrize("mebibytes", [5, 40])
def test_a_view_keeps_its_memory(mebibytes):
    views = [gradient(mebibytes, anchor).numpy()[:, :9] for anchor in range(4)]
    gradient(mebibytes).fill_(7)
    detops.empty_cache()
    for anchor, view in enumerate(views):
        assert_is_gradient(torch.from_numpy(view), anchor)


def test_threads_with_outputs_of_many_sizes():
    def work(anchor):
        for mebibytes in [4, 5, 5, 9, 4, 10] * 3:
            assert_is_gradient(gradient(mebibytes, anchor), anchor)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_outputs_can_be_copied_pickled_and_shared():
    grad = gradient(5)
    for same in copy.deepcopy(grad), pickle.loads(pickle.dumps(grad)), grad.share_memory_():
        gradient(5).fill_(7)
        assert_is_gradient(same)


@needs_recycling
@pytest.mark.parametrize(("sizes", "kept"), [([40] * 4, 80), ([257], 0), ([3], 0)])
def test_what_is_kept_until_the_cache_is_emptied(sizes, kept):
    gradient(1), gc.collect()
    before = allocated_bytes()
    [gradient(mebibytes) for mebibytes in sizes]
    assert (allocated_bytes() - before) / MIB == pytest.approx(kept, abs=2)
    detops.empty_cache()
    assert allocated_bytes() - before < 2 * MIB


@needs_recycling
@pytest.mark.parametrize("mebibytes", [20, 60])
def test_a_spare_that_does_not_fit_is_freed(mebibytes):
    gradient(40), gc.collect()
    before = allocated_bytes()
    grad = gradient(mebibytes)
    assert allocated_bytes() - before == pytest.approx(grad.nbytes - 40 * MIB, abs=2 * MIB)


def test_curves_are_overwritten():
    boxes, zeros = torch.tensor([[0.0, 0, 10, 10]]), torch.zeros(1, dtype=torch.int64)

    def curves():
        found = detops.detection_metric_curves(
            boxes, torch.ones(1), zeros, zeros, boxes, zeros, zeros, 83
        )
        return found.pr_curve, found.pr_scores

    for stale in curves():
        stale.fill_(7)
    del stale
    for curve in curves():
        assert curve[:, :, 1:].isnan().all() and curve[:, :, 0, 2:].isnan().all()
        torch.testing.assert_close(curve[:, :, 0, :2], curve.new_ones(10, 101, 2, 3))
