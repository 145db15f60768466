"""DetectionMetrics in a real Trainer, with one process and with two."""

import math
import os
import random
import threading

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, Subset

import torch_detops as detops
from tests.evaluation_scenes import BOX, pred, target
from tests.ranks import outcome_of, run_ranks
from torch_detops.integrations.lightning import DetectionMetrics

pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|many workers|shuffling|LeafSpec)")


def as_detections(preds):
    """Of images with one prediction or none."""
    boxes, labels = detops.pad_targets(preds)
    return detops.Detections(boxes, 0.9 * (labels >= 0), labels, labels, (labels >= 0).sum(1))


FORMS = {
    "preds": lambda preds, targets: preds,
    "pair": lambda preds, targets: (preds, targets),
    "padded": lambda preds, targets: (as_detections(preds), detops.pad_targets(targets)),
    "detections": lambda preds, targets: as_detections(preds),
    "dict": lambda preds, targets: {"preds": preds, "targets": targets, "loss": 0},
}


class Detector(lightning.LightningModule):
    """An image is its number. In epoch e, those below `hits[e]` are found."""

    def __init__(self, hits=(1,), form=FORMS["preds"]):
        super().__init__()
        self.weight, self.hits, self.form = torch.nn.Parameter(torch.ones(())), hits, form

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch):
        return self.weight * 1

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        images, targets = batch
        hits = self.hits[min(self.current_epoch, len(self.hits) - 1)]
        return self.form([pred(BOX) if image < hits else pred() for image in images], targets)

    test_step = validation_step


def loader(count=3, ids=False, batch_size=2, **options):
    images = [(i, target(BOX, image_id=i + 50) if ids else target(BOX)) for i in range(count)]
    return DataLoader(images, batch_size, collate_fn=lambda b: [*zip(*b, strict=True)], **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = list(callbacks or [DetectionMetrics()])
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_checkpointing=saves, **quiet, **options
    )


def fit(folder, **options):
    """The name and score of the best checkpoint, and the last epoch's mAP."""
    metrics = DetectionMetrics()
    checkpoint = ModelCheckpoint(folder / "saved", "{epoch}", monitor="val_map", mode="max")
    fitter = trainer(checkpoint, metrics, max_epochs=3, **options)
    fitter.fit(Detector(hits=[1, 2, 0]), loader(), loader())
    best = torch.load(checkpoint.best_model_path, weights_only=True)["epoch"]
    return best, checkpoint.best_model_score.item(), metrics.results[0].summary()["map"]


def test_model_checkpoint_keeps_the_epoch_of_the_best_map(tmp_path):
    assert fit(tmp_path) == pytest.approx((1, 67 / 101, 0))


@pytest.mark.parametrize("form", FORMS)
def test_logs_the_summary_and_the_best_f1(form):
    (logged,) = trainer().validate(Detector(form=FORMS[form]), loader(), verbose=False)
    assert len(logged) == 14 and math.isnan(logged["val_map_large"])
    expected = {"map": 34 / 101, "mar_100": 1 / 3, "best_f1": 0.5, "best_f1_threshold": 0.9}
    assert {key: logged[f"val_{key}"] for key in expected} == pytest.approx(expected)


def test_each_loader_of_a_test_run_has_its_own_result():
    metrics = DetectionMetrics(2, iou_thresholds=[0.3], class_names=["cat", "dog"])
    loaders = [loader(), loader(2, shuffle=True), iter(loader(1))]
    logged = trainer(metrics).test(Detector(), loaders, verbose=False)[0]
    maps = [logged[f"test_map/dataloader_idx_{i}"] for i in range(3)]
    assert maps == pytest.approx([34 / 101, 51 / 101, 1])
    assert "Best F1 at IoU 0.3" in str(metrics.results[1]) and "\ncat " in str(metrics.results[1])


def test_the_sampler_orders_tied_scores_by_dataset_index():
    images = [(0, target(BOX)), (0, target())]
    for order in ([0, 1], [1, 0]):
        batches = DataLoader(images, sampler=order, collate_fn=loader().collate_fn)
        assert trainer().validate(Detector(), batches, verbose=False)[0]["val_map"] == 1


class Shuffled:
    def __init__(self):
        self.order = list(range(40))

    def __len__(self):
        return 40

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Cursor(Shuffled):
    def __iter__(self):
        self.position = 0
        while self.position < 40:
            self.position += 1
            yield self.position - 1


class Uncopyable(Cursor):
    def __init__(self):
        self.lock = threading.Lock()


def with_generator():
    return RandomSampler(range(40), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("make_sampler", [Shuffled, Cursor, Uncopyable, with_generator])
def test_the_callback_changes_neither_the_images_nor_the_random_numbers(make_sampler):
    def two_epochs(callback):
        random.seed(0)
        seen, batches = [], loader(40, sampler=make_sampler())
        model = Detector([20])
        model.on_validation_batch_start = lambda batch, *args: seen.extend(batch[0])
        for _ in range(2):
            trainer(callback).validate(model, batches, verbose=False)
        return seen, random.random()

    metrics = DetectionMetrics()
    assert two_epochs(metrics) == two_epochs(lightning.Callback())
    assert metrics.results[0].summary()["mar_100"] == 0.5 and metrics.results[0].num_gt[0] == 40


def test_the_datasets_that_a_sampler_names_are_not_copied():
    class Heavy(list):
        def __deepcopy__(self, memo):
            pytest.fail("copied")

    images = Heavy([(0, target(BOX)), (0, target())])
    sampler = type("Order", (list,), {})([1, 0])
    sampler.source = images
    batches = DataLoader(
        Subset(ConcatDataset([images]), [0, 1]), sampler=sampler, collate_fn=loader().collate_fn
    )
    assert trainer().validate(Detector(), batches, verbose=False)[0]["val_map"] == 1


def test_two_callbacks_keep_their_values_apart():
    with pytest.raises(ValueError, match="prefix must differ between callbacks"):
        trainer(DetectionMetrics(), DetectionMetrics(matching="voc")).validate(Detector(), loader())
    both = trainer(DetectionMetrics(), DetectionMetrics(prefix="exact_", recall_thresholds=None))
    (logged,) = both.validate(Detector(), loader(), verbose=False)
    assert (logged["val_map"], logged["val_exact_map"]) == pytest.approx((34 / 101, 1 / 3))


def test_a_precision_that_rounds_the_ground_truth_is_named():
    with pytest.warns(UserWarning, match="precision='bf16-true' rounds the boxes"):
        trainer(precision="bf16-true").validate(Detector(), loader(), verbose=False)


def test_bad_options_and_steps_are_named():
    with pytest.raises(ValueError, match="iou_threshold must be one of those evaluated"):
        DetectionMetrics(f1_iou_threshold=0.3)
    with pytest.raises(ValueError, match=r"the step must return \(preds, targets\).*got NoneType"):
        trainer().validate(Detector(form=lambda preds, targets: None), loader())


def on_two_ranks(rank, folder):
    os.environ["LOCAL_RANK"] = str(rank)

    def ddp():
        strategy = DDPStrategy(cluster_environment=LightningEnvironment())
        return {"devices": 2, "strategy": strategy}

    def validated(batches, model=None, **options):
        run = trainer(**ddp(), **options).validate
        return outcome_of(lambda: run(model or Detector(), batches, verbose=False)[0]["val_map"])

    broken = Detector(form=lambda preds, targets: [{}] * len(preds) if rank else preds)
    return {
        "errors": [validated(loader(), broken), validated(loader(), use_distributed_sampler=False)],
        "maps": [
            validated(loader()),
            validated(loader(ids=True)),
            validated(loader(batch_size=1, shuffle=True)),
            validated(loader(sampler=[0, 2, 1])),
            validated(loader(), Detector(form=FORMS["padded"])),
            validated(loader(ids=True), use_distributed_sampler=False),
        ],
        "fit": fit(folder, **ddp()),
    }


def test_two_processes_count_a_repeated_image_once_and_fail_together(tmp_path):
    for outcomes in run_ranks(on_two_ranks, 2, tmp_path):
        assert outcomes["maps"] == pytest.approx([34 / 101] * 6)
        assert outcomes["fit"] == pytest.approx((1, 67 / 101, 0))
        broken, without_ids = outcomes["errors"]
        assert isinstance(broken, ValueError) and "must have the key 'boxes'" in str(broken)
        assert isinstance(without_ids, ValueError) and "Pass image_ids" in str(without_ids)
