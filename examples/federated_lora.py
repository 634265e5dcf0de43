"""Federated LoRA: clients tune distilgpt2 on texts of their own, and only the adapters travel.

Each client has one chapter of Python's manual, and is scored on held-out parts of it. The frozen model exists once,
however many clients there are. This example needs transformers and peft.
"""

import argparse
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_dopt import ByKey, FedAvg, TrafficMonitor, WorkerValidation

try:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
except ModuleNotFoundError as error:
    raise SystemExit("This example needs transformers and peft: pip install transformers peft") from error

CONTEXT, ROWS = 32, 40


def chapters(encode: Callable[[str], list[int]], count: int) -> list[tuple[Tensor, list[str]]]:
    """For training and for validation: rows of tokens, and the chapter that each is from."""
    names = sorted(topics, key=lambda name: -len(topics[name]))[:count]
    rows = [torch.tensor(encode(topics[name][:20_000])).unfold(0, CONTEXT, CONTEXT)[:ROWS] for name in names]
    parts = [[own[(torch.arange(len(own)) % 5 == 4) == held_out] for own in rows] for held_out in (False, True)]
    return [(torch.cat(part), [name for name, own in zip(names, part, strict=True) for _ in own]) for part in parts]


class Adapted(pl.LightningModule):
    def __init__(self, language_model: torch.nn.Module, rank: int, lr: float) -> None:
        super().__init__()
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["c_attn"], fan_in_fan_out=True)
        self.language_model = get_peft_model(language_model, adapters)
        self.lr = lr

    def loss(self, rows: Tensor) -> Tensor:
        logits = self.language_model(rows, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), rows[:, 1:].flatten())

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch), batch_size=len(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], lr=self.lr)


def main(argv: Sequence[str] | None = None) -> tuple[list[float], list[float], float]:
    """Returns each client's loss before and after, and the bytes that a client has sent on average."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--config", help="a folder with a config.json, for an untrained model that reads bytes")
    parser.add_argument("--clients", type=int, default=4, help="one for each of the longest chapters")
    parser.add_argument("--per-round", type=int, default=2, help="clients")
    parser.add_argument("--rounds", type=int, default=4, help="of four batches for each of them")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--lr", type=float, default=2e-3, help="of AdamW")
    parser.add_argument("--personal", action="store_true", help="each client keeps its B matrices, and sends only A")
    args = parser.parse_args(argv)

    pl.seed_everything(0, verbose=False)
    if args.config:
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.config))
        parts = chapters(lambda text: list(text.encode()), args.clients)
    else:
        base = AutoModelForCausalLM.from_pretrained(args.model)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        parts = chapters(lambda text: tokenizer.encode(text, verbose=False), args.clients)
    (train, train_keys), (held_out, held_out_keys) = parts
    model = Adapted(base, args.rank, args.lr).eval()
    with torch.no_grad():
        before = [model.loss(held_out[own]).item() for own in ByKey(held_out_keys).split(held_out, args.clients)]

    strategy = FedAvg(
        partition=ByKey(train_keys),
        workers_per_round=args.per_round,
        local_steps=4,
        personal=["*.lora_B.*"] if args.personal else None,
    )
    traffic = TrafficMonitor()
    scoring = WorkerValidation(partition=ByKey(held_out_keys), every_n_epochs=args.rounds)
    trainer = pl.Trainer(
        strategy=strategy,
        devices=1,
        max_epochs=args.rounds,
        check_val_every_n_epoch=args.rounds,
        num_sanity_val_steps=0,
        callbacks=[traffic, scoring],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model.train(), DataLoader(train, batch_size=4, shuffle=True), DataLoader(held_out, batch_size=8))
    trainer.save_checkpoint("runs/federated_lora.ckpt")

    after, sent = scoring.scores["val_loss"], traffic.history[-1]["dopt/bytes_per_worker"]
    for name, first, last in zip(sorted(set(train_keys)), before, after, strict=True):
        print(f"{name:20} loss {first:.2f} -> {last:.2f}")
    print(f"A client has sent {sent / 1e6:.2f} MB on average.")
    return before, after, sent


if __name__ == "__main__":
    main()
