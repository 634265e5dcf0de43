"""Rules and codecs as a user would write them, with public names only."""

import torch

import lightning_dopt as dopt
from lightning_dopt.arguments import Count, Positive, declared


@declared
class Choco(dopt.WorkerStrategy):
    """x̂ ← x̂ + Q(x − x̂), then x ← S(x) + γ Σ_j W_kj (x̂_j − x̂_k). Only the Q travels, behind the step."""

    gamma: Positive = 0.5

    def start(self):
        self.public = self.world.per_worker("public")
        self.gaps = self.world.per_worker("gap", like="zeros")
        self.mixing = self.world.neighbours("news", "ring")

    def before_step(self, step):
        self.world.begin_exchange()
        news = [self.mixing.compress_(worker.weights - self.public[worker]) for worker in self.world.workers]
        self.mixing.start(news)
        for worker, new in zip(self.world.workers, news, strict=True):
            self.public[worker] += new

    def after_step(self, step):
        self.mixing.add_to(self.gaps)
        for worker in self.world.workers:
            worker.weights += self.gamma * self.gaps[worker]
        self.world.end_exchange()


class Scaffold(dopt.FedAvg):
    """A client's gradient is g + v − v_k. Then v_k is the mean of its g, and v moves by Σ (new v_k − old) / n."""

    def start(self):
        self.change = self.world.mean("change")
        self.drift = self.world.mean("drift", buffers=False)
        self.control = self.world.shared("control", like="zeros")
        self.controls = self.world.per_worker("own control", like="zeros")
        self.sums = self.world.per_worker("sum", like="zeros")
        self.counts = self.world.per_worker_values("counts", updates=0)

    def adjust_gradients(self, worker, gradients):
        self.sums[worker] += gradients.clone()
        self.counts[worker].updates += 1
        gradients.add_(self.control, origin=self.controls[worker])

    def local_update(self, batch):
        server = self.world.clients.server
        for client in self.world.clients.train():
            new = self.sums[client] / max(1, self.counts[client].updates)
            self.change.add(client, client.weights, origin=server.weights)
            self.drift.add(client, new, origin=self.controls[client], share=1 / self.world.size)
            self.controls[client], self.counts[client].updates = new, 0
            self.sums[client].zero_()
        with self.world.exchange():
            self.change.start(), self.drift.start()
            server.weights += self.change.wait()
            self.control += self.drift.wait()


@declared
class Restless(dopt.WorkerStrategy):
    """Two exchanges are always in flight. Every `period` steps each worker adds what they bring, ever less of it.

    With x as it was sent a period ago: x_k ← x_k + (½(mean(x) − x_k) + ¼(x of the next worker − x_k)) / its arrivals.
    """

    period: Count = 2

    def start(self):
        self.mean = self.world.mean("mean", period=self.period)
        self.everyone = self.world.gather("everyone", buffers=False, period=self.period)
        self.sent = self.world.per_worker("sent")
        self.tallies = self.world.per_worker_values("tally", arrivals=0)

    def after_step(self, step):
        if step % self.period:
            return
        workers = self.world.workers
        if self.mean.in_flight:
            mean, everyone = self.mean.wait(), self.everyone.wait()
            for worker in workers:
                self.tallies[worker].arrivals += 1 + worker.index % 2
                sent, following = self.sent[worker], everyone[(worker.index + 1) % self.world.size]
                worker.weights += ((mean - sent) / 2 + (following - sent) / 4) / self.tallies[worker].arrivals
            self.world.end_exchange()
        self.world.begin_exchange()
        weights = [self.sent[worker].copy_(worker.weights) for worker in workers]
        self.mean.start(weights), self.everyone.start(weights)

    def report_metrics(self):
        return {"arrivals": self.tallies[0].arrivals}


class Signs(dopt.Codec):
    """Each number's sign, and the mean magnitude of the whole tensor. What it decodes does not encode to the same."""

    def encode(self, tensor):
        return [tensor.sign().to(torch.int8), tensor.abs().mean()]

    def decode(self, parts, like):
        signs, size = parts
        return 0.9 * signs.to(like.dtype) * size


class Dithered(dopt.Codec):
    """Rounds up or down at random, to multiples of 1/64."""

    def encode(self, tensor):
        return [tensor.mul_(64).add_(torch.rand_like(tensor)).floor().short()]

    def decode(self, parts, like):
        return parts[0].to(like.dtype) / 64
