"""torchrun on separate hosts, with the commands read from docs/clusters.md."""

import contextlib
import os
import re
import runpy
import time
from pathlib import Path

import pytest
import torch

from benchmarks.chaos import run, wait_until
from benchmarks.hosts import hosts
from lightning_dopt import load_workers
from tests.cluster.agents import forked_agent
from tests.cluster.runs import ROOT, needs_hosts, run_script, saved

pytestmark = [needs_hosts, pytest.mark.timeout(600)]
PATIENCE = 180


def documented(heading):
    """The commands in the first shell block under `heading`, one for each host."""
    section = (ROOT / "docs/clusters.md").read_text().split(f"\n## {heading}\n")[1]
    block = re.search(r"```bash\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", "")
    return [line for line in block.splitlines() if line and not line.startswith("#")]


@contextlib.contextmanager
def launched(commands, later=0):
    """Gives the hosts, their agents, and a call that starts the next of the `later` ones."""
    Path("examples").symlink_to(ROOT / "examples")
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "TMPDIR": os.getcwd(),
    }
    with hosts(len(commands)) as network, open("log", "a") as log:
        agents = []

        def start():
            host, command = network[len(agents)], commands[len(agents)]
            assert f"ADDRESS={host.address} " in command
            agents.append(forked_agent(host, command, environment, log))

        for _ in range(len(commands) - later):
            start()
        yield network, agents, start
    for agent in agents:
        agent.wait()


def log():
    return Path("log").read_text()


def starts(processes):
    return [int(step) for step in re.findall(rf"Training from step (\d+) on {processes} processes", log())]


def await_that(condition, agents):
    wait_until(lambda: condition() or any(agent.poll() for agent in agents), PATIENCE, every=0.05)
    assert condition(), log()


def alone(*arguments):
    run(1, lambda _: run_script([ROOT / "examples/elastic.py", "--checkpoints", "alone", *arguments]))
    return "alone/final.ckpt"


def test_two_hosts_of_two_processes_gossip_between_nodes():
    with launched(documented("torchrun")) as (_, agents, _):
        await_that(lambda: all(agent.poll() == 0 for agent in agents), agents)
    assert starts(4)[0] == 0
    expected = saved(alone("--workers", 4, "--group-size", 2))["state_dict"]
    torch.testing.assert_close(saved("runs/nodes/final.ckpt")["state_dict"], expected, rtol=0, atol=1e-4)


def test_after_the_loss_of_a_host_the_other_two_end_at_the_unbroken_runs_weights():
    with launched(documented("Losing a host")) as (network, agents, _):
        await_that(lambda: starts(3) and Path("runs/elastic/last.ckpt").exists(), agents)
        earlier = len(starts(2))  # a host that comes late finds the others started
        network[2].kill()
        killed = time.monotonic()
        await_that(lambda: len(starts(2)) > earlier, agents[:2])
        print(f"Training again {time.monotonic() - killed:.1f} s after the kill, from step {starts(2)[-1]}")
        await_that(lambda: all(agent.poll() == 0 for agent in agents[:2]), agents[:2])

    final, expected = "runs/elastic/final.ckpt", alone()
    assert 0 < starts(2)[-1] < saved(final)["global_step"]
    torch.testing.assert_close(load_workers(final), load_workers(expected), rtol=0, atol=0)
    torch.testing.assert_close(saved(final)["state_dict"], saved(expected)["state_dict"], rtol=0, atol=0)


def test_the_middle_host_is_lost_and_a_new_one_with_an_empty_disk_joins():
    """With `-s` it prints the seconds lost and the final losses."""

    def begun(workers):
        return [int(step) for step in re.findall(rf"Training from step (\d+), workers: {workers}", log())]

    flags = ["--steps", "400", "--width", "32", "--layers", "1"]
    commands = [" ".join([command, *flags]) for command in documented("Hosts that come and go")]
    with launched(commands, later=1) as (network, agents, start):
        await_that(lambda: begun(3) and all(Path(f"disk{number}/last.ckpt").exists() for number in (1, 2, 3)), agents)
        two, three = len(begun(2)), len(begun(3))  # a host that comes late finds the others started
        network[1].kill()
        killed = time.monotonic()
        await_that(lambda: len(begun(2)) > two, agents[::2])
        print(f"Training again {time.monotonic() - killed:.1f} s after the kill, from step {begun(2)[-1]}")
        start()
        staying = [agents[0], *agents[2:]]
        await_that(lambda: len(begun(3)) > three, staying)
        paused = time.time() - Path("disk1/last.ckpt").stat().st_mtime
        print(f"Training again {paused:.1f} s after the save for the newcomer, from step {begun(3)[-1]}")
        await_that(lambda: all(agent.poll() == 0 for agent in staying), staying)

    assert 0 < begun(2)[-1] < begun(3)[-1]
    assert "worker 1 is lost. Worker 2 is now worker 1" in log() and "shared model is the start for worker 2" in log()
    assert saved("disk4/last.ckpt")["global_step"] == 400
    main = runpy.run_path(str(ROOT / "examples/language_model.py"))["main"]
    [unbroken] = run(1, lambda _: main([*flags, "--workers", "3"]))
    loss = float(re.search(r"Loss on the held-out text: (\S+)", log())[1])
    print(f"Final loss {loss:.3f}, and {unbroken:.3f} in the unbroken run")
    assert loss == pytest.approx(unbroken, rel=0.1)


def test_after_a_notice_to_one_host_the_others_go_on_from_the_next_step_and_a_signal_to_all_ends_the_job():
    commands = [f"{command} --steps 1000000" for command in documented("Losing a host")]
    with launched(commands) as (_, agents, _):
        await_that(lambda: starts(3) and Path("runs/elastic/last.ckpt").exists(), agents)
        earlier = len(starts(2))
        agents[2].terminate()
        noticed = time.monotonic()
        await_that(lambda: len(starts(2)) > earlier, agents[:2])
        print(f"Training again {time.monotonic() - noticed:.1f} s after the notice, from step {starts(2)[-1]}")
        for agent in agents[:2]:
            agent.terminate()
        wait_until(lambda: all(agent.poll() is not None for agent in agents), 60, every=0.05)
        assert all(agent.poll() is not None for agent in agents)
    stopped_at = int(re.findall(r"Stopped at step (\d+) on 3 processes", log())[-1])
    assert starts(2)[earlier:] == [stopped_at]
