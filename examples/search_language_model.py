"""Fine-tune distilgpt2 by in-place random search, and compare its peak memory with inference and with AdamW.

The task is to finish "A trout is a kind of" with the right one of four words. This example needs transformers.
"""

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_dopt import RandomSearch

try:
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ModuleNotFoundError as error:
    raise SystemExit("This example needs transformers: pip install transformers") from error

KINDS = {
    "animal": "dog cat horse tiger rabbit sheep wolf mouse goat bear zebra monkey trout fox camel deer",
    "food": "pizza burger salad cake sandwich soup pie cookie sausage pancake noodle steak taco muffin stew waffle",
    "tool": "hammer saw drill wrench knife shovel chisel screwdriver rake clamp ladder mallet spade trowel hoe brush",
    "vehicle": "car truck bus van train bicycle tractor taxi scooter tram jeep boat wagon ferry motorcycle sedan",
}
PROMPTS = ["A {} is a kind of", "The {} is a type of", "Every {} is some sort of"]
MODES = ["inference", "random search", "AdamW"]


def task(tokenizer: Any) -> tuple[TensorDataset, TensorDataset]:
    """Prompts, padded on the left, and the token that should follow. Every fourth noun is kept for the test."""
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    parts = []
    for held_out in (False, True):
        pairs = [
            (prompt.format(noun), tokenizer.encode(f" {kind}", add_special_tokens=False)[0])
            for kind, nouns in KINDS.items()
            for index, noun in enumerate(nouns.split())
            for prompt in PROMPTS
            if (index % 4 == 3) == held_out
        ]
        encoded = tokenizer([text for text, _ in pairs], padding=True, return_tensors="pt")
        parts.append(TensorDataset(encoded.input_ids, encoded.attention_mask, torch.tensor([a for _, a in pairs])))
    return parts[0], parts[1]


class NextWord(pl.LightningModule):
    def __init__(self, name: str, optimizer: Any) -> None:
        super().__init__()
        self.language_model = AutoModelForCausalLM.from_pretrained(name)  # in eval mode, so without dropout
        self.make_optimizer = optimizer

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        options = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1, "use_cache": False}
        return self.language_model(tokens, **options).logits[:, -1]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = torch.nn.functional.cross_entropy(self(*batch[:2]), batch[2])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        logits = self(*batch[:2])
        self.log("loss", torch.nn.functional.cross_entropy(logits, batch[2]))
        self.log("accuracy", (logits.argmax(1) == batch[2]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())


def peak_bytes(accelerator: str) -> int:
    if accelerator != "cpu":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run(mode: str, args: argparse.Namespace) -> dict[str, float]:
    pl.seed_everything(args.seed, verbose=False)
    train, test = task(AutoTokenizer.from_pretrained(args.model))
    before = peak_bytes(args.accelerator)
    searching = mode == "random search"
    optimizer = partial(torch.optim.SGD, lr=args.lr) if searching else partial(torch.optim.AdamW, lr=5e-5)
    model = NextWord(args.model, optimizer)
    trainer = pl.Trainer(
        strategy=RandomSearch(in_place=True, sigma=args.sigma) if searching else "auto",
        accelerator=args.accelerator,
        devices=1,
        max_steps=args.steps,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    if mode != "inference":
        trainer.fit(model, DataLoader(train, batch_size=16, shuffle=True))
    scores = trainer.test(model, DataLoader(test, batch_size=16), verbose=False)[0]
    return {**scores, "megabytes": (peak_bytes(args.accelerator) - before) / 1e6}


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=60, help="of random search, and of AdamW")
    parser.add_argument("--lr", type=float, default=1e-5, help="SGD's rate under random search")
    parser.add_argument("--sigma", type=float, default=1e-3, help="size of a perturbation")
    parser.add_argument("--accelerator", default="cpu", help="cpu or gpu")
    parser.add_argument("--seed", type=int, default=0, help="of the data order and the directions")
    args = parser.parse_args(argv)

    # A process's peak never falls, so each mode has a process of its own.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    results = {}
    for mode in MODES:
        with ProcessPoolExecutor(1, mp_context=context) as pool:
            results[mode] = pool.submit(run, mode, args).result()

    print(f"\n{'':15}{'peak MB':>8}{'test loss':>11}{'accuracy':>10}")
    for mode, scores in results.items():
        print(f"{mode:15}{scores['megabytes']:8.0f}{scores['loss']:11.3f}{scores['accuracy']:10.1%}")
    return results


if __name__ == "__main__":
    main()
