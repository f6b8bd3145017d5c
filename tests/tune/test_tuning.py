"""The search and its file. The judge and the clock are made up, so nothing here depends on this machine's speed."""

import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import untranspose
from untranspose import ir
from untranspose.choose.stored import read_choices
from untranspose.errors import BadInputError, CannotVerifyError, ResultsDifferError
from untranspose.passes import Pass
from untranspose.rewrite.examples import example_model
from untranspose.runtime import RunError, Settings
from untranspose.runtime.timing import Effort
from untranspose.tune.judge import Stopwatch, duel
from untranspose.verify import VerifyOptions

from support import assert_same, ops, parse

VERSION_1 = Path(__file__).with_name("choices_v1.json")
WIDE, NARROW = "Conv 1x16x9x10 24x16x3x3 pads=(1,1,1,1)", "Conv 1x24x9x10 8x24x3x3"
SHAPE = {"x": [1, 16, 9, 10]}


LAYERS = "[N,16,H,W] x, weight[24,16,3,3] a, weight[8,24,3,3] b: {}  d = Relu(c)  e = Identity(d)  y = Conv(e, b)"


@pytest.fixture
def model():
    """Its input is of integers, so that tiles can spread no infinity."""
    return example_model("int8" + LAYERS.format("f = Cast<to=1>(x)  c = Conv<pads=[1,1,1,1]>(f, a)"))


@pytest.fixture
def of_floats():
    """The model for which version 1 wrote its file."""
    return example_model("float" + LAYERS.format("c = Conv<pads=[1,1,1,1]>(x, a)"))


class FakeJudge:
    """Each load takes a second of its clock. A model costs what `price` says of its operators and grouped Convs."""

    resolution = 0

    def __init__(self):
        self.now, self.open, self.price, self.settings = 0, 0, likes_one_tiling, None

    @contextmanager
    def load(self, model, feed, rival=None):
        self.now += 1
        assert set(feed) == {value.name for value in model.graph.inputs}
        seen = Counter(node.op for node in model.graph)
        seen.update(node.operand(1).shape for node in model.graph if node.op == "Conv")
        cost = self.price(seen)
        self.open += 1
        try:
            yield lambda: cost
        finally:
            self.open -= 1


def likes_one_tiling(seen):
    """The first Conv is best in tiles of 2×2, second best in tiles of 4×4, and the other is best as it is."""
    return 100 + 5 * seen["MatMul"] - 60 * seen[16 * 24, 16, 1, 1] - 40 * seen[36 * 24, 16, 1, 1]


@pytest.fixture
def judge(monkeypatch):
    fake = FakeJudge()

    def stopwatch(options, settings):
        fake.settings = settings
        return fake

    monkeypatch.setattr("untranspose.tune.judge.Stopwatch", stopwatch)
    monkeypatch.setattr("untranspose.tune.search.time", SimpleNamespace(monotonic=lambda: fake.now))
    yield fake
    assert fake.open == 0


def tuned(model, **keywords):
    return untranspose.optimize(model, **{"tune": True, "verify": False, "test_input_shape": SHAPE, **keywords})


def test_each_region_gets_its_best_rule_and_the_build_can_be_repeated(model, judge, workdir, cli):
    onnx.save(model, "in.onnx")
    flags = "--test-input-shape", "1,16,9,10", "--no-time", "--save-choices", "c.json", "--json", "r.json"
    ended = cli("optimize", "in.onnx", "out.onnx", "--tune", "--threads", 2, *flags)
    assert "kept winograd-2x2 on. Against the original: untuned 1.00x, tuned 1." in " ".join(ended.out.split())
    assert "Verified" in ended.out
    assert (judge.settings.threads, judge.settings.provider) == (2, "CPUExecutionProvider")
    saved = json.loads(Path("c.json").read_text())
    assert saved == json.loads(VERSION_1.read_text()) | {"format_version": 2, "model": saved["model"]}
    report = json.loads(Path("r.json").read_text())["tuning"]
    assert (report["kept"], report["choices"]) == ("tuned", [{"name": "winograd-2x2", "on": True, "region": WIDE}])
    assert {each["choices"][0].get("region") for each in report["trials"]} >= {WIDE, NARROW}

    loads = judge.now
    assert cli("optimize", "in.onnx", "again.onnx", "--choices", "c.json", "--no-verify").code == 0
    assert (Path("again.onnx").read_bytes(), judge.now) == (Path("out.onnx").read_bytes(), loads)
    assert_same(model, onnx.load("again.onnx"), H=13, W=6)


def test_no_tile_is_tried_where_it_might_spread_an_infinity(of_floats, judge):
    regions = {choice.region for trial in tuned(of_floats).report.tuning.trials for choice in trial.choices}
    assert (WIDE in regions, NARROW in regions) == (False, True)


def test_without_a_gain_the_result_is_the_untuned_one(model, judge):
    judge.price = lambda seen: 100 - 0.1 * seen["Concat"]
    result = tuned(model)
    assert result.report.tuning.kept == "untuned"
    assert result.model == untranspose.optimize(model, verify=False, test_input_shape=SHAPE).model


def test_a_gain_in_a_region_must_hold_in_the_whole_model(model, judge):
    def price(seen):
        is_whole = seen["Shape"]  # regions have fixed sizes
        return 200 if is_whole else likes_one_tiling(seen)

    judge.price = price
    tuning = tuned(model).report.tuning
    assert (tuning.kept, max(each.speedup for each in tuning.trials) > 1.5) == ("untuned", True)


def test_a_narrow_winner_that_loses_in_the_whole_model_does_not_take_a_clear_one_with_it(model, judge):
    def price(seen):
        narrow = seen[36 * 8, 24, 1, 1]
        return 100 - 50 * seen[16 * 24, 16, 1, 1] + (80 if seen["Shape"] else -5) * narrow

    judge.price = price
    tuning = tuned(model).report.tuning
    assert [each.region for each in tuning.choices.items] == [WIDE]
    tried = [[choice.region for choice in each.choices] for each in tuning.trials if each.is_whole]
    assert tried[:2] == [[WIDE, NARROW], [WIDE]]


def test_one_unlucky_load_does_not_bring_the_original_back(model, judge):
    lucky = iter([50])
    judge.price = lambda seen: next(lucky, 100) if seen["Identity"] else 100
    assert tuned(model).report.tuning.kept == "untuned"


def test_the_original_is_kept_if_it_is_fastest_and_that_is_replayed(model, judge, workdir):
    judge.price = lambda seen: 50 if seen["Identity"] else 100
    result = tuned(model, save_choices="c.json")
    assert (result.report.tuning.kept, ops(result.model)) == ("original", ops(model))
    assert untranspose.optimize(model, verify=False, choices="c.json").model == result.model


def test_the_original_still_keeps_to_a_limit_on_ranks(judge):
    judge.price = lambda seen: 50 if seen["Neg"] else 100
    given = example_model("float[2,3,4,5,6] x: n = Neg(x)  a = Neg(n)  y = Transpose<perm=[0,1,4,2,3]>(a)")
    result = tuned(given, test_input_shape=None, max_rank=4)
    ranks = [len(node.attribute[0].ints) for node in result.model.graph.node if node.op_type == "Transpose"]
    assert (result.report.tuning.kept, max(ranks) <= 4) == ("original", True)


def test_a_form_is_chosen_for_its_region(judge):
    judge.price = lambda seen: 100 - 20 * seen[24, 16, 1, 3]
    given = example_model("float[1,16,300] x, weight[24,16,3] w: y = Conv(x, w)")
    result = tuned(given, test_input_shape=None)
    assert list(map(str, result.report.tuning.choices.items)) == ["planar-conv on for Conv 1x16x300 24x16x3"]
    assert_same(given, result.model)


@pytest.mark.parametrize(("liked", "site"), [("Tanh", "a"), ("Erf", "b")])
def test_two_equal_layers_with_other_neighbours_are_decided_apart(judge, liked, site):
    def price(seen):
        planar = seen[16, 16, 1, 3]
        if seen["Tanh"] and seen["Erf"]:  # the whole model
            return 100 - 20 * (planar == 1)
        return 100 + (-20 if seen[liked] else 20) * planar

    judge.price = price
    given = example_model(
        "float[1,16,300] x, float[1,16,300] z, weight[16,16,3] v, weight[16,16,3] w:"
        "  t = Tanh(x)  a = Conv(t, v)  e = Erf(z)  b = Conv(e, w)  n = Relu(a)  m = Relu(b)  y = Add(n, m)"
    )
    result = tuned(given, test_input_shape=None)
    assert list(map(str, result.report.tuning.choices.items)) == [f"planar-conv on at {site}"]
    assert_same(given, result.model)


def test_a_form_that_pays_only_for_neighbours_together_is_found(judge):
    judge.price = lambda seen: 100 + 10 * seen["Transpose"] - 15 * seen["Conv"]
    given = example_model(
        "float[1,40,48] x, weight[48,96] v, weight[96,48] w: a = MatMul(x, v)  r = Relu(a)  t = Tanh(r)"
        "  y = MatMul(t, w)"
    )
    result = tuned(given, test_input_shape=None)
    assert ops(result.model) == ["Transpose", "Conv", "Relu", "Tanh", "Conv", "Transpose"]
    assert_same(given, result.model)


TWO_PRODUCTS = "float[400,16] x, weight[16,16] v, weight[16,16] w: a = MatMul(x, v)  y = MatMul(a, w)"


def test_a_rule_whose_estimate_is_wrong_is_turned_off(judge):
    judge.price = lambda seen: 100 - 20 * (seen["MatMul"] == 2 == seen.total())
    tuning = tuned(example_model(TWO_PRODUCTS), test_input_shape=None).report.tuning
    assert list(map(str, tuning.choices.items)) == ["push-linear-map off"]


def test_a_choice_that_does_not_run_is_left_out(model, judge):
    def price(seen):
        if seen["Concat"]:
            raise RunError("no kernel")
        return 100

    judge.price = price
    tuning = tuned(model).report.tuning
    assert (tuning.kept, tuning.trials[0].speedup) == ("untuned", None)


def test_a_tuned_model_that_fails_verification_is_left_out(model, judge, monkeypatch):
    check = untranspose.verify.Reference.check

    def strict(reference, result):
        if any(node.op == "Concat" for node in result.graph):
            raise ResultsDifferError("too far")
        return check(reference, result)

    monkeypatch.setattr("untranspose.verify.Reference.check", strict)
    report = tuned(model, verify=True, time=False).report
    assert (report.tuning.kept, "the tuned model is left out" in report.notes[0]) == ("untuned", True)


def test_the_file_stays_within_a_tenth(model, judge, monkeypatch):
    monkeypatch.setattr("untranspose.choose.growth._SLACK", 0)  # as for a model of many such layers
    assert tuned(model).report.tuning.kept == "untuned"


@pytest.mark.parametrize(("budget", "kept"), [(0, "untuned"), (6, "untuned"), (30, "tuned")])
def test_the_budget_is_kept_but_for_the_last_measurement(model, judge, budget, kept):
    judge.price = lambda seen: 100 + 5 * seen["MatMul"] - 60 * seen[16 * 24, 16, 1, 1]
    stages = []
    tuning = tuned(model, tune_budget=budget, progress=stages.append).report.tuning
    assert (tuning.kept, tuning.untried > 0, "original" in tuning.speedups) == (kept, True, True)
    assert tuning.seconds <= max(budget, 2)
    assert f"tuning, 0 of {budget:g} s: the untuned result" in stages


def test_a_trial_whose_passes_outlast_the_budget_is_given_up(judge):
    class Slow(Pass):
        name = "slow"

        def run(self, model, context):
            judge.now += 100 * (not context.choices.is_on("push-linear-map"))

    judge.price = lambda seen: 100
    tuning = tuned(example_model(TWO_PRODUCTS), test_input_shape=None, passes=["default", Slow]).report.tuning
    assert not any(each.is_whole for each in tuning.trials)
    assert (tuning.kept, tuning.untried, 100 < tuning.seconds < 120) == ("untuned", 1, True)


def test_a_model_far_slower_than_its_rival_is_given_up_in_its_first_run(monkeypatch):
    endless = parse("""g (float[1] x) => (float[1] y) { go = Constant<value = bool {1}>()
        y = Loop("", go, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) { d = Or(c, c) e = Neg(a) }>
    }""")
    monkeypatch.setattr("untranspose.tune.judge._FIRST_RUN", 0.1)
    stopwatch, feed = Stopwatch(VerifyOptions(), Settings(threads=1)), {"x": np.ones(1, np.float32)}
    with pytest.raises(RunError, match=r"no answer within 0\.14 s"), stopwatch.load(ir.load(endless), feed, rival=0.01):
        pass


def test_a_lead_within_the_noise_is_no_gain():
    judge, effort = SimpleNamespace(resolution=0), Effort(60, 5)
    scattered = iter([0.5, 1.4, 0.9, 0.7, 1.3] * 3)
    assert not duel(judge, lambda: 1, lambda: next(scattered), effort).is_gain
    assert duel(judge, lambda: 1, lambda: 0.9, effort).is_gain
    assert not duel(SimpleNamespace(resolution=0.2), lambda: 1, lambda: 0.9, effort).is_gain


def test_onnxruntime_as_the_judge_gives_a_right_model(wrapped, monkeypatch):
    for effort in ("_REGION", "_WHOLE", "_FINAL"):
        monkeypatch.setattr(f"untranspose.tune.search.{effort}", Effort(1, 2))
    result = untranspose.optimize(wrapped, tune=True, verify=False, input_layout="NHWC-to-NCHW", tune_budget=20)
    assert {"original", "untuned"} <= set(result.report.tuning.speedups)
    untranspose.compare(untranspose.optimize(wrapped, verify=False, input_layout="NHWC-to-NCHW").model, result.model)


def test_an_original_that_onnxruntimes_optimizer_breaks_is_tuned_all_the_same(judge):
    given = example_model("float[N,3] x: a = Dropout(x)  k = Div(1.0, 1.0)  y = Mul(a, k)")
    assert_same(given, tuned(given, test_input_shape=None).model)


def test_a_model_that_does_not_run_cannot_be_tuned(wrapped):
    wrapped.graph.node[3].op_type, wrapped.graph.node[3].domain = "Mystery", "mine"
    wrapped.opset_import.add(domain="mine", version=1)
    with pytest.raises(CannotVerifyError, match="nothing was tuned"):
        untranspose.optimize(wrapped, tune=True, verify=False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tune_budget": 5}, "needs --tune"),
        ({"tune": True, "tune_budget": -1}, "0 or more"),
        ({"tune": True, "tune_budget": float("nan")}, "0 or more"),
        ({"tune": True, "provider": "abacus"}, "abacus"),
        ({"choices": "missing.json"}, "cannot read the file of choices missing.json"),
        ({"save_choices": "in.onnx"}, "--save-choices"),
    ],
)
def test_bad_flags(workdir, keywords, message):
    with pytest.raises(BadInputError, match=message):
        untranspose.optimize("in.onnx", **keywords)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_replayed(of_floats, tmp_path, encoding):
    (file := tmp_path / "c.json").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    retrained = of_floats.graph.initializer[0]
    retrained.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(retrained), retrained.name))
    steps = untranspose.optimize(of_floats, verify=False, choices=file).report.steps
    assert [step.rules for step in steps if step.name == "tuned-forms"] == [{"winograd-2x2": 1}]


def test_a_choice_that_finds_no_region_is_noted(of_floats):
    notes = untranspose.optimize(of_floats, verify=False, choices=VERSION_1, dim="H=30").report.notes
    assert any("winograd-2x2" in note and "found nothing" in note for note in notes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 3', "format version 3, not 2; upgrade"),
        ('"format_version": 1,', "", "lacks the field `format_version`"),
        ('"format_version": 1', '"format_version": "1"', "at format_version: .* valid integer"),
        ('"sizes"', '"size"', "'size' is no field; did you mean 'sizes'"),
        ('"region"', '"where"', "at choices.0: 'where' is no field"),
        ("winograd-2x2", "winograd-2x3", "did you mean winograd-2x2"),
        ("winograd-2x2", "fold-rows", "fold-rows holds for the whole model"),
        ("true", '"yes"', "at choices.0.on: .* valid boolean"),
        ('"H": 9', '"H": -9', "at sizes.H"),
        ('"H": 9', '"H": 9, "H": 8', "gives 'H' twice"),
        ('"model": "', '"model": "0', "made for another model"),
        ("{", "", "is no file of choices"),
    ],
)
def test_a_bad_file_gets_a_clear_error(of_floats, tmp_path, old, new, message):
    (file := tmp_path / "c.json").write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(BadInputError, match=message):
        untranspose.optimize(of_floats, verify=False, choices=file)


def test_a_rule_that_version_1_turned_off_takes_along_what_has_been_split_from_it(tmp_path):
    entries = [{"name": name, "on": False} for name in ("push-linear-map", "fuse-group-norm")]
    (file := tmp_path / "c.json").write_text(json.dumps({"format_version": 1, "choices": entries}))
    items = read_choices(file, [], ["push-linear-map", "upsample-by-conv-transpose"]).choices.items
    assert list(map(str, items)) == ["push-linear-map off", "upsample-by-conv-transpose off"]


def test_another_model_is_refused_unless_the_file_names_none(wrapped, workdir, cli):
    ended = cli("optimize", "in.onnx", "out.onnx", "--choices", VERSION_1)
    assert (ended.code, "another model" in ended.err, Path("out.onnx").exists()) == (2, True, False)
    Path("any.json").write_text('{"format_version": 1, "choices": [{"name": "Normalize_Permutations", "on": false}]}')
    steps = untranspose.optimize(wrapped, verify=False, choices="any.json").report.steps
    assert "normalize-permutations" not in [step.name for step in steps]
