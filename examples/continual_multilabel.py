"""Learn a few yes-or-no attributes at a time: each task trains its own subset of the sigmoid outputs.

A task is one `fit`. The attributes are CelebA's, or are derived from Fashion-MNIST's classes.
"""

import lightning.pytorch as pl
import torch
from continual_permuted import report
from datamodules import ImageData, example_parser, trainer_options
from image_sets import Images
from models import deep_mlp
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchmetrics.classification import MultilabelF1Score

from lightning_dopt import GEM, AllReduceSGD, ContinualMonitor, EpisodicMemory

# Classes: 0 T-shirt, 1 trouser, 2 pullover, 3 dress, 4 coat, 5 sandal, 6 shirt, 7 sneaker, 8 bag, 9 ankle boot.
FASHION_ATTRIBUTES = {
    "long sleeves": [2, 4, 6],
    "for summer": [0, 3, 5],
    "covers the legs": [1, 3],
    "has a collar": [4, 6],
    "for sport": [0, 7],
    "for winter": [2, 4, 9],
    "footwear": [5, 7, 9],
    "leather": [5, 8, 9],
}
ATTRIBUTES_OF_CLASS = torch.tensor([[c in classes for classes in FASHION_ATTRIBUTES.values()] for c in range(10)])


class Task(Dataset):
    """Images, the attributes of one task, and its number: replayed samples must say which outputs are theirs."""

    def __init__(self, images: Images, task: int, tasks: int) -> None:
        attributes = images.targets if images.targets.ndim == 2 else ATTRIBUTES_OF_CLASS[images.targets]
        self.images, self.task, self.attributes = images, task, attributes.long().chunk(tasks, dim=1)[task]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int]:
        return self.images[index][0], self.attributes[index], self.task


class AttributeNet(pl.LightningModule):
    def __init__(self, shape: tuple[int, int, int], tasks: int, per_task: int) -> None:
        super().__init__()
        self.network = nn.Sequential(deep_mlp(shape, tasks * per_task), nn.Unflatten(1, (tasks, per_task)))
        self.f1 = nn.ModuleList(MultilabelF1Score(per_task) for _ in range(tasks))

    def forward(self, images: Tensor, task: Tensor) -> Tensor:
        return self.network(images)[torch.arange(len(task)), task]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, attributes, task = batch
        loss = nn.functional.binary_cross_entropy_with_logits(self(images, task), attributes.float())
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        images, attributes, task = batch
        self.f1[dataloader_idx].update(self(images, task).sigmoid(), attributes)
        self.log("val_f1", self.f1[dataloader_idx])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main(argv: list[str] | None = None) -> dict[str, ContinualMonitor]:
    parser = example_parser(__doc__, dataset="fashion_mnist", choices=["fashion_mnist", "celeba"])
    parser.add_argument("--tasks", type=int, default=4, help="equal groups of attributes")
    parser.add_argument("--memory", type=int, default=256, help="samples remembered of each task")
    parser.add_argument("--workers", type=int, help="if not given, one per device")
    parser.add_argument("--plot", metavar="FILE", help="draw the two score matrices")
    args = parser.parse_args(argv)

    data = ImageData(args.dataset, args.root, limit=args.limit)
    attributes = data.outputs if args.dataset == "celeba" else len(FASHION_ATTRIBUTES)
    if args.tasks < 1 or attributes % args.tasks or attributes < 2 * args.tasks:
        parser.error(f"--tasks must cut the {attributes} attributes into equal groups of at least two")
    data.setup()
    train = data.parts["train"]
    shares = [train.take(indices) for indices in train.shuffled().tensor_split(args.tasks)]  # new images for each task
    val_loaders = [data.loader(Task(data.parts["val"], task, args.tasks)) for task in range(args.tasks)]

    monitors = {name: ContinualMonitor("val_f1") for name in ("plain", "GEM")}
    memory = EpisodicMemory(per_task=args.memory, batch_size=args.memory)
    for name, monitor in monitors.items():
        pl.seed_everything(args.seed, verbose=False)
        model = AttributeNet(data.shape, args.tasks, attributes // args.tasks)
        for task, images in enumerate(shares):
            # A new Trainer for each task. The memory and the monitor are the same throughout.
            strategy = GEM(memory=memory, workers=args.workers) if name == "GEM" else AllReduceSGD(workers=args.workers)
            trainer = pl.Trainer(strategy=strategy, callbacks=[monitor], max_epochs=1, **trainer_options(args))
            trainer.fit(model, data.loader(Task(images, task, args.tasks), train=True), val_loaders)

    if trainer.is_global_zero:
        report(monitors, args.plot)
    return monitors


if __name__ == "__main__":
    main()
