from types import SimpleNamespace

import untranspose
from untranspose.report import wording
from untranspose.report.terminal import Terminal

from support import parse


def test_a_size_that_only_the_data_tells_is_a_question_mark():
    model = parse("""g (float[9,2,3] x, bool[9] c) => (float[n,3,2] y) {
        k = Compress<axis=0>(x, c)
        y = Transpose<perm=[0,2,1]>(k)
    }""")
    assert wording.move(untranspose.explain(model).transposes[0]).startswith("[?,2,3] by [0,2,1]")


def test_of_many_outputs_the_worst_are_listed(capsys):
    outputs = [SimpleNamespace(name=f"present{n}", max_error=n * 1e-6, relative_error=n * 1e-7) for n in range(20)]
    errors = {"max_error": 1e-5, "relative_error": 1e-6, "edge_case": "", "untried": (), "agreement": None}
    Terminal().verification(SimpleNamespace(outputs=outputs, input_shapes=[{}], warnings=(), **errors))
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("  present19:") and lines[7:] == ["  and 14 more outputs with no larger error"]


def test_an_error_that_only_extreme_values_show_names_its_run():
    def model(gain):
        return parse(f"""g (float[8,8] x) => (float[8,8] y) <float at = {{100}}, float gain = {{{gain}}}> {{
            a = Sub(x, at)  b = Relu(a)  c = Mul(b, gain)  y = Add(x, c)
        }}""")

    verdict = wording.verdict(untranspose.compare(model(1.0), model(1.000001)))
    assert verdict.endswith('peak (in the run "values times 1000").')


def test_a_mask_follows_a_pinned_number_of_new_tokens():
    model = parse("""g (float[1,seq] x, float[1,past] k, float[1,total] m) => (float[1,?] y) {
        y = Concat<axis=1>(x, k, m)
    }""")
    assert untranspose.explain(model, dim="seq=1").report.sizes == {"past": 128, "total": 129}
