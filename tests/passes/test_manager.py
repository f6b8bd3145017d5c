from dataclasses import dataclass
from typing import ClassVar

import pytest

from untranspose.errors import BadInputError
from untranspose.ir import clone, load, to_proto
from untranspose.passes import Context, Pass, PassError, Pipeline, available_passes, build_pipeline, summary_of
from untranspose.passes.manager import MAX_CHANGES
from untranspose.passes.spec import write_spec

from support import parse

TEXT = "g (float[2,3] x) => (float[3,2] y) { a = Identity(x)  y = Transpose(a) }"


class Edits(Pass):
    """Edits the model at the runs that `script` marks with a 1."""

    def __init__(self, name, script="", phase="fuse"):
        self.name, self.script, self.phase = name, iter(script), phase

    def run(self, model, context):
        if next(self.script, "0") == "1":
            model.graph.sink.touch()


@dataclass
class Tunable(Pass):
    name: ClassVar[str] = "tunable"
    always: bool = False
    max_count: "int | None" = None
    ratio: float = 1.0
    label: str = ""

    @property
    def after_loop(self):
        return self.always

    def run(self, model, context):
        pass


def order(*loop, once=()):
    return "".join(step.name for step in Pipeline(loop, once).run(load(parse(TEXT)), Context())[1:])


def test_a_pass_runs_again_only_if_something_changed_since_it_started():
    assert order(Edits("a"), Edits("b"), Edits("c")) == "abc"
    assert order(Edits("a"), Edits("b", "1"), Edits("c")) == "abcab"


def test_a_phase_waits_until_those_before_it_have_settled():
    assert order(Edits("a", "11"), Edits("N", phase="layout"), Edits("t", phase="layout")) == "aaaNt"
    assert order(Edits("a", "01"), Edits("N", "1", "layout"), Edits("t", "", "layout")) == "aNtaaNt"


def test_a_list_of_passes_keeps_its_order_whatever_their_phases():
    assert order(Edits("N", phase="layout"), Edits("a", "1"), Edits("t", phase="layout")) == "NaNat"


def test_a_plugins_pass_may_ask_to_wait_or_to_run_once():
    waits = type("Waits", (Tunable,), {"name": "waits", "phase": "fuse", "costly": True})
    last = type("Last", (Tunable,), {"name": "last", "after_loop": True})
    pipeline = build_pipeline(plugins=[waits, last])
    assert (pipeline.loop[-1].name, pipeline.once[0].name) == ("waits", "last")


def test_passes_after_the_loop_run_once():
    assert order(Edits("a"), once=(Edits("z", "11"),)) == "az"


def test_a_pass_that_never_settles_is_stopped_and_the_rest_go_on():
    context = Context()
    steps = Pipeline((Edits("a", "1" * 999), Edits("N", phase="layout"))).run(load(parse(TEXT)), context)
    assert [step.name for step in steps[1:]] == ["a"] * MAX_CHANGES + ["N"]
    assert "a was stopped" in context.notes[0]


def test_steps_describe_the_model_that_they_leave():
    seen = []
    steps = build_pipeline("remove-no-ops").run(load(parse(TEXT)), Context(), [lambda step, model: seen.append(step)])
    assert steps == seen
    assert [(s.index, s.name, s.changed, s.nodes, s.transposes, s.bytes_moved) for s in steps] == [
        (0, "input", True, 2, 1, 24),
        (1, "remove-no-ops", True, 1, 1, 24),
        (2, "remove-no-ops", False, 1, 1, 24),
    ]
    replay = build_pipeline(steps[1].spec)
    assert (replay.loop, replay.names) == ((), ["remove-no-ops"])


def test_plain_assignments_count_as_edits_and_spare_clones():
    class Assigns(Edits):
        def run(self, model, context):
            first, second = model.graph
            first.op = "Neg"
            second.attributes["perm"] = (1, 0)

    model = load(parse(TEXT))
    twin = clone(model)
    assert [step.changed for step in Pipeline((Assigns("a"),)).run(model, Context())[1:]] == [True, False]
    assert [(node.op_type, len(node.attribute)) for node in to_proto(model).graph.node] == [
        ("Neg", 0),
        ("Transpose", 1),
    ]
    assert [node.attributes for node in twin.graph] == [{}, {}]


def test_an_error_names_the_pass():
    class Raises(Edits):
        def run(self, model, context):
            raise KeyError("perm")

    class Loops(Edits):
        def run(self, model, context):
            first, second = model.graph
            first.set_input(0, second.output)

    with pytest.raises(PassError, match="the pass raises failed with KeyError: 'perm'") as caught:
        order(Raises("raises"))
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(PassError, match=r"the pass loops failed .* cycle"):
        order(Loops("loops"))


@pytest.mark.parametrize(
    "typed",
    ["remove-dead,fold-constants", " Remove_Dead , FOLD CONSTANTS ,", ["RemoveDead", "fold-constants{ }"]],
)
def test_names_are_read_however_they_are_spelt(typed):
    assert build_pipeline(typed).names == ["remove-dead", "fold-constants"]


def test_default_and_skip():
    everything = list(available_passes())
    assert sorted(build_pipeline().names) == sorted(everything)
    assert build_pipeline("default").names == build_pipeline().names
    left = build_pipeline(skip=["Remove_Dead,fold-constants", "remove-no-ops"]).names
    assert set(everything) - set(left) == {"remove-dead", "fold-constants", "remove-no-ops"}
    assert build_pipeline("").names == []


def test_options_take_the_type_of_their_field_and_can_be_written_back():
    pipeline = build_pipeline("tunable{ Max-Count = 3, ratio=.5 label='a, B' ALWAYS=True },tunable", plugins=[Tunable])
    assert pipeline == Pipeline((Tunable(),), (Tunable(True, 3, 0.5, "a, B"),))
    assert build_pipeline(write_spec(pipeline.once[0]), plugins=[Tunable]).once == pipeline.once


def test_a_pass_named_beside_default_takes_its_place():
    pipeline = build_pipeline("default,tunable{ratio=2}", plugins=[Tunable])
    assert [each for each in pipeline.loop if each.name == "tunable"] == [Tunable(ratio=2.0)]


@pytest.mark.parametrize(
    ("passes", "skip", "message"),
    [
        ("remove-ded", (), "no pass named 'remove-ded'; did you mean remove-dead?"),
        ("duplicates", (), "did you mean merge-duplicates?"),
        ("qqq", (), "choose from .*remove-dead"),
        (None, ["fold-constnats"], "did you mean fold-constants?"),
        ("tunable{alway=true}", (), "no option of tunable named 'alway'; did you mean always?"),
        ("tunable{always=maybe}", (), "true or false, not 'maybe'"),
        ("tunable{max_count=1.5}", (), "a whole number, not '1.5'"),
        ("tunable{always=true", (), "cannot read the pass list at '{always=true'"),
        ("tunable{=3}", (), "cannot read"),
    ],
)
def test_a_bad_pass_list_says_what_is_right(passes, skip, message):
    with pytest.raises(BadInputError, match=message):
        build_pipeline(passes, skip, [Tunable])


def test_every_pass_has_a_summary():
    for kind in available_passes().values():
        assert summary_of(kind).endswith(".")
