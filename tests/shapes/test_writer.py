import random

import numpy as np
import pytest

from untranspose.ir import remove_unused, replace, to_proto
from untranspose.ir.sizes import broadcast, evaluate, floor_div, maximum, minimum, product, symbol, trunc_div
from untranspose.shapes import SizeWriter, UnwritableError

from shape_oracle import graph, inferred
from support import ops, random_feed, run

N, H, W = map(symbol, "NHW")
POINTS = [{"N": n, "H": h, "W": w} for n, h, w in [(1, 1, 1), (2, 1, 3), (3, 4, 1), (2, 3, 5)]]


def start(body="t = Relu(x)", opset=18, **constants):
    model = inferred(graph("float[N,H,W,6] x", f"{body} y = Identity(t)", opset, **constants))
    return model, SizeWriter(model), model.graph.outputs[0].producer.operand()


def finish(model, value):
    model.graph.sink.set_inputs([value])
    return to_proto(model)


@pytest.mark.parametrize(
    ("shape", "target"),
    [((N, H, W, 2, 3), [0, 0, 0, 2, 3]), ((N, H * W, 6), [0, -1, 6]), ((3, H, 2 * N * W), [3, 0, -1])],
)
def test_literal_targets(shape, target):
    model, writer, value = start()
    assert writer.is_literal(value.shape, shape)
    result = writer.reshape(model.graph, value, shape)
    assert (result.shape, result.dtype, result.producer.operand(1).ints()) == (shape, value.dtype, target)


def test_no_reshape_where_none_is_needed():
    model, writer, value = start()
    assert writer.reshape(model.graph, value, (N, H, W, 6)) is value


def test_arithmetic_reads_the_inputs_and_is_shared():
    model, writer, value = start()
    assert not writer.is_literal(value.shape, (6, N, H, W))
    first = writer.reshape(model.graph, value, (6, N, H, W))
    assert ops(finish(model, first))[2:] == ["Shape", "Concat", "Reshape"]
    assert writer.reshape(model.graph, value, (6, N, H, W)).producer.inputs == first.producer.inputs
    assert [reader.op for reader in value.readers] == ["Identity", "Reshape", "Reshape"]


def test_what_was_removed_is_written_again():
    model, writer, _ = start()
    remove_unused(writer.vector(model.graph, [N * H, 3]).producer)
    proto = finish(model, writer.vector(model.graph, [N * H, 3]))
    assert run(proto, random_feed(proto, N=2, H=5))[0].tolist() == [10, 3]


@pytest.mark.parametrize("opset", [10, 13, 18])
def test_vectors(opset):
    sizes = [N, H, 7, 2 * H * W - N, floor_div(H - 2 * W, 3), floor_div(H, W), minimum(H, 2), maximum(H - 2, W) * N]
    sizes += [broadcast(N, minimum(N - 1, 1)), trunc_div(2 - H, 2), -H, 5 - H * H]
    model, writer, _ = start(opset=opset)
    assert all(map(writer.derivable, sizes))
    proto = finish(model, writer.vector(model.graph, sizes))
    for point in POINTS:
        assert run(proto, random_feed(proto, **point))[0].tolist() == [evaluate(size, point, 0) for size in sizes]


def test_a_size_from_the_data_needs_a_value_that_has_it():
    model, writer, value = start("r = Relu(x) n = NonZero(r) t = Concat<axis=1>(n, n)")
    count, revision = value.producer.operand().shape[1], model.revision
    assert not writer.derivable(count)
    with pytest.raises(UnwritableError):
        writer.vector(model.graph, [N * 2, count])
    assert model.revision == revision
    from_source = writer.vector(model.graph, [count * N, count + 1], value)
    writer.offer(value.producer.operand())
    proto = finish(model, model.graph.add("Concat", from_source, writer.vector(model.graph, [count * count]), axis=0))
    feed = random_feed(proto, N=2)
    found = int((feed["x"] > 0).sum())
    assert run(proto, feed)[0].tolist() == [found * 2, found + 1, found * found]


def test_values_of_other_branches_and_removed_ones_are_not_measured():
    branch = "b () => (u) { u = Relu(n) }"
    model, writer, value = start(
        f"n = NonZero(x) t = If(c) <then_branch = {branch}, else_branch = {branch}> m = Abs(n)", c=np.array(True)
    )
    first, second = value.producer.subgraphs
    size = first.outputs[0].shape[1]
    removed = list(model.graph)[2].output
    writer.offer(first.outputs[0])
    writer.offer(removed)
    replace(removed, removed.producer.operand())
    remove_unused(removed.producer)
    assert writer.vector(first, [size]).graph is first
    with pytest.raises(UnwritableError):
        writer.vector(second, [size])


@pytest.mark.parametrize("opset", [11, 13, 14, 18])
def test_random_regroupings_of_tensors_that_may_be_empty(opset, rounds=25):
    rng = random.Random(opset)
    for _ in range(rounds):
        starts, ends = [rng.randint(0, 1) for _ in range(3)], [2**62] * 3
        model, writer, value = start("t = Slice(x, a, b)", opset, a=[*starts, rng.choice([0, 0, 0, 6])], b=[*ends, 6])
        factors = [*value.shape[:3], floor_div(value.shape[3], 2), 2]
        if rng.random() < 0.7:
            rng.shuffle(factors)
        cuts = [0, *sorted(rng.choices(range(6), k=rng.randint(0, 3))), 5]
        shape = tuple(product(factors[cuts[index] : cuts[index + 1]]) for index in range(len(cuts) - 1))
        proto = finish(model, writer.reshape(model.graph, value, shape))
        for point in POINTS:
            feed = random_feed(proto, **point)
            kept = feed["x"][starts[0] :, starts[1] :, starts[2] :, 6 - value.shape[3] :]
            expected = kept.reshape([evaluate(dim, point, 0) for dim in shape])
            np.testing.assert_array_equal(run(proto, feed)[0], expected, strict=True)
