"""Any text given to one of our parsers is either refused with a BadInputError or read correctly."""

import contextlib
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

from untranspose.api.arguments import read_dims, read_shapes
from untranspose.errors import BadInputError
from untranspose.interface import change_edges, pin_sizes
from untranspose.interface.conversion import converted
from untranspose.ir import check, load, to_proto
from untranspose.options import ZooOptions
from untranspose.passes import Context, Pass, build_pipeline
from untranspose.passes.spec import write_spec
from untranspose.zoo.plan import make_limits

from support import parse

MODEL = parse("g (float[batch,4,6,8] x, float[2,3] m) => (float[batch,4,6,8] y) { y = Relu(x) }")


@dataclass
class Knobs(Pass):
    name = "knobs"
    count: int = 1
    ratio: float | None = 0.5
    label: str | None = "plain"
    loud: bool = False

    def run(self, model, context):
        pass


def pass_list(text):
    """What is written for a pass, as reproducers do, makes that pass again."""
    pipeline = build_pipeline(text, plugins=[Knobs])
    for each in (*pipeline.loop, *pipeline.once):
        with _must_be_taken():
            again = build_pipeline(write_spec(each), plugins=[Knobs])
        assert repr([*again.loop, *again.once]) == repr([each])


def layout(text, side="input"):
    """The declared shape, the line of numpy and the conversions all agree."""
    model = load(MODEL)
    for change in change_edges(model, Context(sizes={"batch": 5}), **{f"{side}_layouts": [text]}):
        shape = (2, 3) if change.name == "m" else (5, 4, 6, 8)
        old = np.arange(math.prod(shape)).reshape(shape)
        new = converted(old, change.moves)
        assert new.shape == tuple(eval(str(size), {"batch": 5}) for size in change.shape)
        np.testing.assert_array_equal(eval(change.numpy_line, {"np": np, "x": old}), new)
        np.testing.assert_array_equal(change.to_old(new), old)
    check(model)
    to_proto(model)


def output_layout(text):
    layout(text, "output")


def shape(text):
    [(name, sizes)] = read_shapes([text], "--input-shape", True).items()
    assert read_shapes([f"{name}:{','.join(map(str, sizes))}"], "--input-shape", True) == {name: sizes}
    if any(isinstance(size, str) for size in sizes):  # a name frees a size
        return
    model = load(MODEL)
    pin_sizes(model, {name: sizes}, {})
    assert sizes in [
        tuple(dim.dim_value for dim in each.type.tensor_type.shape.dim) for each in to_proto(model).graph.input
    ]


def dim(text):
    [(name, size)] = read_dims([text]).items()
    assert read_dims([f"{name}={size}"]) == {name: size}
    model = load(MODEL)
    pin_sizes(model, {}, {name: size})
    assert to_proto(model).graph.output[0].type.tensor_type.shape.dim[0].dim_value == size


def memory_size(text):
    """A size is one number and one unit, and no part of the text is dropped."""
    size = make_limits(ZooOptions(max_memory=text)).memory
    unit = text.strip().lstrip("0123456789.").strip()
    assert unit.isalpha()
    number = float(text.strip().removesuffix(unit).strip())
    assert math.isclose(size, number * make_limits(ZooOptions(max_memory=f"8{unit}")).memory / 8, abs_tol=1)


EXAMPLES = {
    pass_list: [
        "default,knobs{count=3,ratio=1e-3,loud}",
        "knobs{label='a, \"b\"' once=no}, Remove_Dead",
        'knobs{label="none"}',
    ],
    layout: ["NHWC-to-NCHW", "x:NCHW->NCHW2c", "order=0,2,3,1", "m: strides=(1, 2)", "auto", "NCH8c_to_NCH"],
    output_layout: ["y:NCHW to NHWC4c", "strides=192,1,32,4", "auto", "NCH8c-to-NHC2h"],
    shape: ["x:1,4,6,8", "m:[2 x 3]", "x: (7, 4, 6, 8,)"],
    dim: ["batch=1", " batch = 12 "],
    memory_size: ["4GB", "1.5 gib", "512M"],
}


@contextlib.contextmanager
def _must_be_taken():
    try:
        yield
    except BadInputError as error:
        raise AssertionError(error) from None


def is_taken(parser, text):
    try:
        parser(text)
    except BadInputError:
        return False
    return True


PIECES = [*"{}[]()=,:'\" \t\n\0-+_.xeE0189²٣ßİ\udcff", "none", "nan", "1e999", "9" * 19, "9" * 400, "-to-", "2c"]


def mutated(examples, rng):
    text = rng.choice(examples)
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randint(0, len(text)), rng.choice(examples)
        piece = rng.choice(["", rng.choice(PIECES), other[rng.randrange(len(other)) :][:4]])
        text = text[:start] + piece + text[start + rng.randint(0, 2) :]
    return text


@pytest.mark.parametrize("parser", EXAMPLES)
def test_mutated_examples(parser):
    rng = random.Random(0)
    for example in EXAMPLES[parser]:
        parser(example)
    outcomes = [is_taken(parser, mutated(EXAMPLES[parser], rng)) for _ in range(500)]
    assert 10 < sum(outcomes) < 490


@pytest.mark.parametrize("label", ["none", "", "a, b", "{x}", """it's "so" """, "''", '"', "a='b'"])
def test_any_text_can_be_an_option(label):
    assert build_pipeline(write_spec(Knobs(label=label)), plugins=[Knobs]).loop == (Knobs(label=label),)


@pytest.mark.parametrize("text", ["1.GB", "1.5.5GB", "8@B", "12M.5 GiB"])
def test_a_memory_size_is_not_read_in_part(text):
    assert not is_taken(memory_size, text)
