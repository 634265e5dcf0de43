"""ExperienceReplay against a plain loop, and a memory with a total."""

import pytest
from torch.utils.data import DataLoader

from lightning_dopt import EpisodicMemory, ExperienceReplay
from tests.strategies.plain_tasks import ORIGIN, PER_TASK, TASKS, learn, plain_continual, through
from tests.strategies.problem import (
    Regression,
    assert_same,
    flat,
)
from tests.support.training import quiet_trainer

pytestmark = pytest.mark.shares_processes


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_experience_replay_adds_the_gradient_on_a_sample_of_all_memories(processes):
    weights, _, seen = learn(processes, through(ExperienceReplay, weight=0.7))
    assert {len(seen[task, 0, False]) for task in (1, 2, 3)} == {PER_TASK}
    assert_same(weights, plain_continual(seen, lambda g, on, task, step: g + 0.7 * on(seen[task, step, False])))


def learn_within_a_total(task, memory, model, **options):
    trainer = quiet_trainer(
        ExperienceReplay(memory=memory, seed=0), precision="64-true", max_epochs=options.get("epochs", 1)
    )
    trainer.fit(model, DataLoader(TASKS[task], batch_size=12), ckpt_path=options.get("resume"))
    trainer.save_checkpoint("task.ckpt")
    return [[target.item() for _, target in kept] for kept in memory.tasks]


def test_a_total_is_shared_evenly_among_the_tasks_so_far():
    memory, model = EpisodicMemory(total=25), Regression(batch_norm=False)
    kept = [learn_within_a_total(task, memory, model) for task in range(4)]
    assert [list(map(len, each)) for each in kept] == [[25], [12] * 2, [8] * 3, [6] * 4]
    assert [{ORIGIN[target] for target in task} for task in kept[3]] == [{0}, {1}, {2}, {3}]
    assert set(kept[3][0]) < set(kept[1][0]) and kept[3][0] != kept[0][0][:6]


def test_a_task_that_is_taken_up_again_gives_the_earlier_ones_their_samples_back():
    def run(*parts):
        memory, model = EpisodicMemory(total=20), Regression(batch_norm=False)
        learn_within_a_total(0, memory, model)
        for options in parts:
            kept = learn_within_a_total(
                1, EpisodicMemory(total=20) if "resume" in options else memory, model, **options
            )
        return kept, flat(model)

    assert_same(run({}, {"epochs": 2, "resume": "task.ckpt"}), run({"epochs": 2}))
