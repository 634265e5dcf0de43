"""Codecs on their own and over flat storage, and the bytes that they put on a real link."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_dopt as dopt
from benchmarks import contenders
from benchmarks.hosts import hosts
from benchmarks.jobs import Job
from benchmarks.workloads import Samples, Workload
from lightning_dopt._engine.comm.wire import Packets, decoded, pieces_of
from lightning_dopt.codecs import checked
from tests.cluster.runs import needs_hosts
from tests.strategies.own_rules import Signs
from tests.strategies.plain_codecs import PLAIN, top
from tests.support.toys import Net, fit

OURS = {"int8": checked("codec", "int8"), "int4": checked("codec", "int4"), "top": dopt.TopK(0.3)}
each_of_ours = pytest.mark.parametrize("name", OURS)


def through(codec, tensor):
    return codec.decode(codec.encode(tensor), tensor)


def through_flat_storage(codec, tensors, shares=1):
    vector = dopt.Vector(tensors).clone()
    pieces = pieces_of(vector.schema, codec, shares)
    [fields] = Packets(pieces, 1, vector.schema.device).fields
    for piece, own in zip(pieces, fields, strict=True):
        piece.encode(piece.of(vector), own)
    return decoded(pieces, fields, vector.schema).named


def assorted(dtype, scale=1.0):
    shapes = [(), (1,), (255,), (256,), (3, 257), (4097,), (300, 301), (8, 16, 3, 3), (5,), (64, 128)]
    tensors = {str(shape): scale * torch.randn(shape, dtype=dtype) for shape in shapes}
    return tensors | {
        "channels last": scale * torch.randn(8, 16, 3, 3, dtype=dtype).to(memory_format=torch.channels_last)
    }


@each_of_ours
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float64, 1e-20), (torch.float32, 1), (torch.float32, 1e30)])
@pytest.mark.parametrize("shares", [1, 7])
def test_a_codec_follows_its_definition_on_each_tensor_however_the_storage_is_cut(name, dtype, scale, shares):
    tensors = assorted(dtype, scale)
    expected = {key: PLAIN[name](tensor) for key, tensor in tensors.items()}
    torch.testing.assert_close({key: through(OURS[name], t) for key, t in tensors.items()}, expected, rtol=0, atol=0)
    torch.testing.assert_close(through_flat_storage(OURS[name], tensors, shares), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fraction", [1e-4, 1 / 100, 1 / 32, 1 / 16, 1])
def test_top_k_at_any_fraction(fraction):
    tensors = assorted(torch.float64)
    expected = {key: top(tensor, fraction) for key, tensor in tensors.items()}
    torch.testing.assert_close(through_flat_storage(dopt.TopK(fraction), tensors), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("codec", "size"), [("int8", 1.016), ("int4", 0.516), (dopt.TopK(1 / 32), 0.125)])
def test_the_bytes_of_a_weight(codec, size):
    parts = checked("codec", codec).encode(torch.randn(2**16))
    assert sum(part.nbytes for part in parts) / 2**16 == pytest.approx(size, abs=1e-3)


@each_of_ours
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(name, bad):
    sparse = torch.randn(9000) * (torch.arange(9000) % 3 == 0) * (torch.arange(9000) > 4500)
    assert not through(OURS[name], sparse)[sparse == 0].any()
    sparse[7] = bad
    assert not through(OURS[name], sparse)[7].isfinite()
    assert through(OURS[name], sparse)[4096:].isfinite().all()
    assert not through(OURS[name], torch.full([5000], bad)).isfinite().any()


@pytest.mark.parametrize("codec", [*OURS.values(), Signs()], ids=repr)
def test_half_precision_complex_and_empty_tensors_keep_their_kind(codec):
    tensors = {
        "half": torch.randn(300).bfloat16(),
        "complex": torch.randn(70, dtype=torch.cfloat),
        "none": torch.ones(0),
    }
    for name, result in through_flat_storage(codec, tensors).items():
        assert (result.shape, result.dtype) == (tensors[name].shape, tensors[name].dtype)
        assert (result - tensors[name]).norm() <= 0.7 * tensors[name].norm()


@each_of_ours
def test_the_kernels_do_not_grow_with_the_number_of_tensors(name):
    def kernels(count):
        class Counting(TorchDispatchMode):
            calls = 0

            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                self.calls += not function.is_view
                return function(*args, **kwargs or {})

        vector = dopt.Vector({str(index): torch.randn(60_000 // count - 1) for index in range(count)}).clone()
        [piece] = pieces_of(vector.schema, OURS[name])
        [[fields]] = Packets([piece], 1, vector.schema.device).fields
        with Counting() as counting:
            piece.encode(piece.of(vector), fields)
            piece.decode(fields)
        return counting.calls

    assert kernels(200) == kernels(2) < 45


def test_a_subclass_of_ours_is_called_as_it_is_written():
    class Doubled(dopt.TopK):
        def decode(self, parts, like):
            return 2 * super().decode(parts, like)

    assert through_flat_storage(Doubled(0.5), {"a": torch.tensor([1.0, 3.0])})["a"].tolist() == [0, 6]


@pytest.mark.parametrize(
    ("encode", "decode", "words"),
    [
        (lambda t: t.half(), None, "must return a list of tensors"),
        (lambda t: [t, 3], None, "must return a list of tensors"),
        (lambda t: [t[t > 0]], lambda parts, like: like, "must not depend on the values"),
        (lambda t: [t], lambda parts, like: parts[0].flatten(), r"body.0.weight.*shape \(6, 4\)"),
    ],
)
def test_a_slip_in_a_users_codec_is_named(encode, decode, words):
    kind = type("Slip", (dopt.Codec,), {"encode": staticmethod(encode), "decode": staticmethod(decode)})
    with pytest.raises((TypeError, ValueError), match=words):
        fit(Net(), dopt.LocalSGD(workers=2, period=1, compression=kind()))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("INT8", "int8"),
        (torch.int8, "int8"),
        ("int-4", "int4"),
        ("TopK(1 / 32)", "TopK(0.03125)"),
        ("top_k(.5)", "TopK(0.5)"),
    ],
)
def test_a_codec_as_people_type_it(typed, meant):
    assert repr(dopt.LocalSGD(compression=typed).compression) == meant


WEIGHTS = 784 * 512 + 512 * 10


@needs_hosts
@pytest.mark.parametrize(
    ("strategy", "arguments", "per_weight"),
    [
        (dopt.DecentralizedSGD, {"topology": "one_peer", "compression": "int8"}, 1.016),
        (dopt.ChocoSGD, {}, 2 * 0.125),
        (dopt.AllReduceSGD, {"compression": "int4"}, 0.516 * 2 * 2 / 3),
        (dopt.LocalSGD, {"period": 2, "delay": 1, "compression": "int8"}, 1.016 * 2 * 2 / 3 / 2),
        (dopt.LocalSGD, {"period": 2, "fragments": 2, "compression": Signs()}, 2 / 2),
    ],
)
@pytest.mark.slow
def test_what_is_encoded_is_what_a_real_interface_counts(strategy, arguments, per_weight):
    def network():
        return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))

    workload = Workload(network, Samples.random([784], 10_000))
    contender = partial(contenders.lightning, workload, strategy=strategy, **arguments)
    with hosts(3) as made, Job(contender, "cpu", steps=8, warmup=5, size=3, hosts=made) as job:
        assert job.lap().bytes_sent / 8 == pytest.approx(per_weight * WEIGHTS, rel=0.08)
