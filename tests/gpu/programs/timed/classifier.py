"""Trains a classifier with Lightning, with validation and a checkpoint after each epoch.

The images are made in the training process, because the DataLoader has no workers.
"""

import json
import statistics
import tempfile
import time

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import v2

times = {"step": [], "sample": [], "collation": [], "validation": [], "checkpoint": []}


class Images(Dataset):
    def __init__(self, count):
        self.count = count
        self.image = torch.randint(0, 255, (3, 256, 256), dtype=torch.uint8)
        self.augment = v2.Compose([v2.RandomResizedCrop(160), v2.ToDtype(torch.float32, True)])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        start = time.perf_counter()
        image = self.augment(self.image)
        times["sample"].append(time.perf_counter() - start)
        return image, index % 10


def collate(samples):
    start = time.perf_counter()
    batch = default_collate(samples)
    times["collation"].append(time.perf_counter() - start)
    return batch


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.resnet18(num_classes=10)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    def on_train_batch_start(self, _, index):
        now = time.perf_counter()
        if index > 0:
            times["step"].append(now - self.step_start)
        self.step_start = now

    def on_validation_start(self):
        self.validation_start = time.perf_counter()

    def on_validation_end(self):
        times["validation"].append(time.perf_counter() - self.validation_start)


class TimedTrainer(lightning.Trainer):
    def save_checkpoint(self, *args, **options):
        start = time.perf_counter()
        super().save_checkpoint(*args, **options)
        times["checkpoint"].append(time.perf_counter() - start)


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    trainer = TimedTrainer(
        max_epochs=3,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    loaders = [DataLoader(Images(64 * batches), 64, collate_fn=collate) for batches in (16, 5)]
    trainer.fit(Classifier(), *loaders)
print(
    json.dumps(
        {
            "steps": trainer.global_step,
            "step": statistics.median(times["step"]),
            "loading": 64 * statistics.mean(times["sample"]) + statistics.mean(times["collation"]),
            "validation": sum(times["validation"]),
            "checkpoint": sum(times["checkpoint"]),
        }
    )
)
