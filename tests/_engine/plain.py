"""Local SGD as a loop over copies of a module, without a Trainer."""

from functools import partial

import torch

from tests.support.toys import samples, state_of


def _closure(module, optimizer, batch):
    optimizer.zero_grad()
    loss = module.loss(batch)
    loss.backward()
    return loss


def plain_step(module, optimizer, batch, step, worker):
    optimizer.step(partial(_closure, module, optimizer, batch))


def plain_local_sgd(make_module, *, workers=3, batches=4, epochs=1, period=2, local_step=plain_step):
    """Each worker's final state, on `shards(workers, 4 * batches)` in order, in batches of 4."""
    data = samples(workers * batches * 4)
    modules = [make_module() for _ in range(workers)]
    optimizers = [module.configure_optimizers() for module in modules]
    for step in range(batches * epochs):
        for worker, (module, optimizer) in enumerate(zip(modules, optimizers, strict=True)):
            start = 4 * (worker * batches + step % batches)
            local_step(module, optimizer, data[start : start + 4], step, worker)
        if (step + 1) % period == 0:
            for copies in zip(*(module.parameters() for module in modules), strict=True):
                mean = torch.stack(copies).mean(0).detach()
                for copy in copies:
                    copy.data.copy_(mean)
    return [state_of(module) for module in modules]


def mean_of(states):
    return {name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}
