"""Every example, in a small form."""

import json
import math
import os

import compare
import continual_multilabel
import continual_permuted
import federated_head
import language_model
import parle
import pytest
import quickstart
import search_lenet
import timm
import torch

import lightning_dopt
from benchmarks import accuracy, gem_traffic
from tests.examples import files
from tests.support.processes import on_processes


def test_the_quickstart_learns_the_digits(capsys):
    assert quickstart.main(["--epochs", "8", "--topology", "one-peer", "--workers", "5"]) > 0.9
    assert "Test accuracy of the consensus of 5 workers" in capsys.readouterr().out


def test_the_comparison_draws_five_strategies_by_steps_and_time_and_the_four_that_send_by_bytes(tmp_path):
    steps, sent, seconds = compare.main(["--steps", "10", "--seeds", "2", "--workers", "4"]).axes
    assert [len(ax.lines) for ax in (steps, sent, seconds)] == [5, 4, 5]
    times = {line.get_label(): line.get_xdata()[-1] for line in seconds.lines}
    assert times["all-reduce"] > times["no mixing"] == pytest.approx(10 * 0.02)
    assert (tmp_path / "compare.png").exists()


def test_the_language_model_learns_in_shards():
    def run(*flags):
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        return language_model.main(["--steps", "8", "--period", "4", "--width", "16", *flags])

    loss = on_processes(2, lambda: run("--shard"))[0]
    assert 2 < loss < 5.5  # guessing gives ln 256


def test_the_language_model_learns_a_streamed_text_and_goes_on_where_it_stopped(tmp_path):
    (tmp_path / "text").write_text("Grüße aus Köln. " * 4000, encoding="utf-8")
    flags = ["--text", "text", "--workers", "2", "--period", "4", "--width", "16", "--layers", "1", "--steps", "50"]
    loss = language_model.main(flags)
    assert loss < 2.5
    assert torch.load("runs/language_model/last.ckpt")["global_step"] == 40
    assert language_model.main(flags) == loss


def test_parle_and_its_rivals_learn_with_as_many_exchanges_as_their_periods_give():
    results = parle.main(["--dataset", "digits", "--steps", "60", "--period", "5", "--workers", "2"])
    exchanges = {name: scores["dopt/exchanges"] for name, scores in results.items()}
    assert exchanges == {"AllReduceSGD": 60, "ElasticAveraging": 6, "Parle": 12}
    assert all(scores["val_acc"] > 0.5 for scores in results.values()), results


def test_clients_train_a_head_on_the_features_of_an_image_folder(tmp_path):
    files.class_folders(tmp_path / "images", labels=(0, 5, 11), each=40)
    backbone = tmp_path / "backbone"
    backbone.mkdir()
    torch.save(timm.create_model("test_resnet").state_dict(), backbone / "pytorch_model.bin")
    (backbone / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": {"classifier": "fc"}})
    )
    flags = f"--dataset folder --root images --backbone local-dir:{backbone} --size 32 --clients 2 5 --rounds 15"
    assert federated_head.main(flags.split()) == {2: 1.0, 5: 1.0}


@pytest.mark.parametrize(
    "flags", ["--steps 60 --lr 0.03 --sigma 0.02", "--steps 8 --precision 16-true --prioritize 0.5 --keep-best"]
)
def test_eight_workers_search_a_half_precision_lenet(flags):
    results = search_lenet.main(["--dataset", "digits", "--lr", "0.01", *flags.split()])
    if "--keep-best" in flags:
        assert results["dopt/forward_passes"] == 8 * 8 * 3
        assert results["test_loss"] < 3
    else:
        assert results["dopt/forward_passes"] == 60 * 8 * 2
        assert results["test_acc"] > 0.2


def test_a_language_model_is_tuned_in_place_beside_inference_and_adamw(tmp_path):
    import search_language_model as example
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ByteLevelBPETokenizer()
    text = " " + " ".join([*example.KINDS, *example.KINDS.values(), *example.PROMPTS])
    words.train_from_iterator([text], min_frequency=1, special_tokens=["<end>"], show_progress=False)
    words.save("words.json")
    PreTrainedTokenizerFast(tokenizer_file="words.json", eos_token="<end>").save_pretrained(tmp_path / "model")
    config = GPT2Config(vocab_size=words.get_vocab_size(), n_positions=16, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    results = example.main(["--model", "model", "--steps", "40", "--lr", "0.002"])
    assert results["random search"]["loss"] < results["inference"]["loss"] - 0.01
    assert results["AdamW"]["loss"] < results["inference"]["loss"] - 0.01
    assert all(scores["megabytes"] > 0 for scores in results.values())


def test_both_gems_forget_permuted_tasks_less_than_plain_training(tmp_path, fashion_mnist):
    monitors = continual_permuted.main(
        ["--tasks", "3", "--per-task", "1000", "--limit", "1000", "--memory", "64", "--plot", "scores.png"]
    )
    assert all(monitor.scores.shape == (3, 3) for monitor in monitors.values())
    forgetting = {name: monitor.summary["dopt/forgetting"] for name, monitor in monitors.items()}
    assert forgetting["plain"] > max(forgetting["GEM"], forgetting["A-GEM"]), forgetting
    assert (tmp_path / "scores.png").stat().st_size > 10_000


def test_gem_keeps_attributes_that_plain_training_loses(fashion_mnist):
    monitors = continual_multilabel.main(["--limit", "4000", "--memory", "64"])
    assert monitors["GEM"].scores.shape == (4, 4)
    assert monitors["GEM"].summary["dopt/acc"] > monitors["plain"].summary["dopt/acc"]


def test_the_multilabel_example_takes_celeba(tmp_path, monkeypatch):
    files.celeba(tmp_path / "data", monkeypatch)
    monitors = continual_multilabel.main(["--dataset", "celeba", "--tasks", "2", "--memory", "4"])
    assert monitors["GEM"].scores.shape == (2, 2)


def test_the_accuracy_benchmark_runs_every_case_and_says_that_short_runs_miss(capsys, fashion_mnist):
    results = accuracy.main(["--scale", "0.01"])
    gossip = {figure.name: figure for figure in results["gossip"]}
    assert gossip["ring"].points == gossip["ring, on two processes"].points
    assert [len(figures) for figures in results.values()] == [5, 7, 11, 2, 2, 3, 2, 8, 2, 3, 6, 3]
    assert "≥ 85.0: MISSED" in capsys.readouterr().out


def test_the_traffic_benchmark_counts_a_model_a_step_for_allreduce_and_more_for_gem(fashion_mnist):
    sent = gem_traffic.main(["--scale", "0.005"])
    weights, steps = 784 * 100 + 100 + 100 * 100 + 100 + 100 * 10 + 10, 5 * 50 // 10
    assert sent["AllReduceSGD"] == [pytest.approx(4 * weights * steps, rel=0.25)]
    assert sent["AllReduceSGD"] < sent["GEM"]


def test_a_second_site_goes_on_with_the_language_model_of_the_first():
    def site(name):
        flags = ["--steps", "8", "--period", "4", "--width", "16", "--checkpoints", name]
        return language_model.main([*flags, "--sites", "shared", "--name", name])

    assert site("paris") == site("tokyo") < math.log(256)
    assert [list(each["sites"]) for each in lightning_dopt.read_rounds("shared")] == [["paris"]] * 5


def test_federated_lora_trains_and_sends_only_the_adapters(tmp_path):
    import federated_lora
    from transformers import GPT2Config

    GPT2Config(vocab_size=256, n_positions=32, n_embd=16, n_layer=1, n_head=2).save_pretrained(tmp_path / "tiny")
    flags = ["--config", str(tmp_path / "tiny"), "--clients", "3", "--per-round", "3", "--rounds", "4", "--lr", "0.05"]
    before, after, sent = federated_lora.main([*flags, "--personal", "--rank", "2"])
    assert all(last < first for first, last in zip(before, after, strict=True))
    assert sent == 4 * (2 * 16) * 4  # four rounds of one matrix A in float32
    for record in torch.load("runs/federated_lora.ckpt")["lightning_dopt"]["worker_states"].values():
        assert [name.split(".")[-3] for name in record["replica"]["weights"]] == ["lora_B"]
