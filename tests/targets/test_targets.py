"""Targets as files: printing, loading, and the errors that name a wrong key."""

import dataclasses
import re
from pathlib import Path

import pytest
import tomli
from untranspose.verify.fault.reproducer import replay_command

import untranspose
from untranspose import BadInputError, layout
from untranspose.targets import TARGETS, Costs, Target, load_target
from untranspose.verify import VerifyOptions
from untranspose.zoo.journal import Journal
from untranspose.zoo.plan import make_plan

MODELS = Path(__file__).parents[2] / "models"
HEAD = "format_version = 1\n"


def written(text, encoding="utf-8"):
    Path("mine.toml").write_bytes(text.encode(encoding))
    return "mine.toml"


def test_the_command_lists_the_built_in_targets(cli):
    lines = cli("targets").out.splitlines()
    assert [line.split(None, 1) for line in lines] == [[name, each.description] for name, each in TARGETS.items()]
    assert "did you mean npu" in cli("targets", "nup").err


@pytest.mark.parametrize("name", TARGETS)
def test_a_printed_target_gives_the_same_graph_as_its_name(name, workdir, cli):
    # Without `extends`, so that every value has to come from the printed text.
    file = written(re.sub(r"(?m)^extends.*", "", cli("targets", name).out))
    assert load_target(file) == dataclasses.replace(TARGETS[name], name=file)
    by_name, by_file = (
        untranspose.optimize(MODELS / "torch_vit.onnx", verify=False, target=target) for target in (name, Path(file))
    )
    assert by_name.model == by_file.model
    assert by_file.report.target == file


def test_every_field_is_a_key_of_the_printed_file():
    table = tomli.loads(TARGETS["npu"].to_toml())
    assert table.keys() - {"format_version", "extends"} == {each.name for each in dataclasses.fields(Target)} - {"name"}
    assert list(table["costs"]) == [each.name for each in dataclasses.fields(Costs)]


def test_a_file_overrides_only_what_it_names(workdir):
    text = """extends = "NPU"\r\nMax-Rank = false\r\nlacks = ["gemm", "com.microsoft::Gelu"]\r\ndescription = 'é\xa0"x"'
        [forms]\ndense_as_conv = false\n[prices]\npacked-heads = -1\n[strided]\n"my::Op" = 2\n[costs]\nweight = 0.5"""
    mine, npu = load_target(written(HEAD + text, "utf-8-sig")), TARGETS["npu"]
    assert mine == dataclasses.replace(
        npu,
        name="mine.toml",
        description='é\xa0"x"',
        max_rank=None,
        lacks=frozenset({"Gemm", "com.microsoft::Gelu"}),
        forms=tuple(form for form in npu.forms if form != "dense-as-conv"),
        prices={**npu.prices, "packed-heads": -1},
        strided={**npu.strided, "my::Op": 2},
        costs=dataclasses.replace(npu.costs, weight=0.5),
    )
    assert load_target(written(mine.to_toml())) == mine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_rank = 4", "format_version = 1"),
        ("format_version = 2", "upgrade untranspose"),
        (HEAD + "max_rnak = 4", "'max_rnak'; did you mean max_rank"),
        (HEAD + "max_rank = 4\nmax-rank = 3", "max_rank is given twice"),
        (HEAD + "max_rank = 1", "max_rank must be a whole number from 2 up, or false, not 1"),
        (HEAD + "max_rank = true", "max_rank must be"),
        (HEAD + 'may_add_bytes = "no"', 'may_add_bytes must be true or false, not "no"'),
        (HEAD + 'extends = "gpu"', "no built-in target named 'gpu'"),
        (HEAD + 'lacks = "Gemm"', "lacks must be a list"),
        (HEAD + 'lacks = ["Gem"]', "'Gem'; did you mean Gemm"),
        (HEAD + 'forms = ["planar-conv"]', "forms must be a table"),
        (HEAD + "[forms]\nplanar-cnov = true", "did you mean planar-conv"),
        (HEAD + "[forms]\nplanar-conv = 2", "forms.planar-conv must be true or false"),
        (HEAD + "[forms]\nmax_rank = 4", "move it above the first table"),
        (HEAD + "[prices]\nplanar-conv = nan", "prices.planar-conv must be a number"),
        (HEAD + "[costs]\ncopy_run = -1", "costs.copy_run must be a number from 0"),
        (HEAD + "[costs]\nweight = 0", "costs.weight must be a number from 0.001"),
        (HEAD + "[strided]\nSoftmux = 1", "did you mean Softmax"),
        (HEAD + "max_rank: 4", "line 2"),
    ],
)
def test_a_wrong_file_is_exit_2_and_names_the_cause(text, message, workdir, cli):
    ended = cli("optimize", "in.onnx", "out.onnx", "--target", written(text))
    assert (ended.code, Path("out.onnx").exists()) == (2, False)
    assert message in ended.err
    assert "mine.toml" in ended.err


def test_a_missing_file_is_named(workdir):
    with pytest.raises(BadInputError, match=r"cannot read the target file none\.toml"):
        untranspose.explain("in.onnx", target="none.toml")


def test_the_first_release_s_attributes_and_keywords_work():
    flags = [(each.may_add_bytes, each.keeps_fusions, each.max_rank) for each in layout.TARGETS.values()]
    assert flags == [(False, True, None), (True, True, None), (False, True, 4)]
    mine = layout.Target("mine", TARGETS["npu"].costs, max_rank=3, keeps_fusions=False)
    assert (mine.costs.weight, mine.max_rank, mine.keeps_attention, mine.lacks) == (0.01, 3, False, frozenset())
    assert dataclasses.replace(mine, keeps_fusions=True).keeps_fusions
    assert len({mine, *TARGETS.values()}) == 4
    with pytest.raises(TypeError, match="max_rnak"):
        layout.Target("mine", max_rnak=3)


def test_a_manifest_finds_its_target_beside_itself_and_an_edit_is_not_resumed(workdir):
    Path("zoo").mkdir()
    manifest, file = Path("zoo/manifest.toml"), Path("zoo/mine.toml").absolute()
    manifest.write_text(HEAD + '[models.a]\npath = "../in.onnx"\nflags = { target = "mine.toml" }')
    journals = []
    for text in (HEAD, HEAD + "max_rank = 3"):
        file.write_text(text)
        [job] = make_plan(manifest, None, (), False, {}).jobs
        assert job.flags["target"] == str(file)
        journals.append(Journal(manifest, [job])._files["a"])
    assert journals[0] != journals[1]


def test_a_reproducer_holds_a_copy_of_the_target(workdir, tmp_path):
    mine = dataclasses.replace(load_target(written(HEAD + 'lacks = ["Gemm"]')), max_rank=3)
    command = replay_command(tmp_path, "remove-dead", mine, [], VerifyOptions(), can_run=False)
    assert f"--target {tmp_path / 'target.toml'}" in command
    assert load_target(tmp_path / "target.toml") == dataclasses.replace(mine, name="target.toml")
