"""Targets as files: printing, loading, and the errors that name a wrong key."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import tomli

import untranspose
from untranspose import BadInputError
from untranspose.options import ZooOptions
from untranspose.rewrite.examples import example_model
from untranspose.targets import TARGETS, Costs, Target, load_target
from untranspose.zoo.journal import Journal
from untranspose.zoo.plan import make_plan

MODELS = Path(__file__).parents[2] / "models"
HEAD = "format_version = 2\n"
VERSION_1 = Path(__file__).with_name("version_1")


def written(text, encoding="utf-8"):
    Path("mine.toml").write_bytes(text.encode(encoding))
    return "mine.toml"


def test_the_command_lists_the_built_in_targets(cli):
    lines = cli("targets").out.splitlines()
    assert [line.split(None, 1) for line in lines] == [[name, each.description] for name, each in TARGETS.items()]
    assert "did you mean npu" in cli("targets", "nup").err


@pytest.mark.parametrize("name", TARGETS)
def test_a_printed_target_gives_the_same_graph_as_its_name(name, workdir, cli):
    file = written(cli("targets", name).out)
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
    text = """extends = "NPU"\r\nMax-Rank = false\r
        lacks = ["gemm", "com.microsoft::Gelu", "-Einsum"]\r\ndescription = 'é\xa0"x"'
        [forms]\ndense_as_conv = false\n[prices]\npacked-heads = -1\n[strided]\n"my::Op" = 2\n[costs]\nweight = 0.5"""
    mine, npu = load_target(written(HEAD + text, "utf-8-sig")), TARGETS["npu"]
    assert mine == dataclasses.replace(
        npu,
        name="mine.toml",
        description='é\xa0"x"',
        max_rank=None,
        lacks=npu.lacks - {"Einsum"} | {"Gemm", "com.microsoft::Gelu"},
        forms={**npu.forms, "dense-as-conv": False},
        prices={**npu.prices, "packed-heads": -1},
        strided={**npu.strided, "my::Op": 2},
        costs=dataclasses.replace(npu.costs, weight=0.5),
    )
    assert load_target(written(mine.to_toml())) == mine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_rank = 4", "lacks the field `format_version`, which is 2"),
        ("format_version = 3", "upgrade untranspose"),
        (HEAD + "max_rnak = 4", "'max_rnak' is no field; did you mean 'max_rank'"),
        (HEAD + "tiles_convs = true", "'tiles_convs' is no field"),
        (HEAD + "max_rank = 4\nmax-rank = 3", "'max_rank' is given twice"),
        (HEAD + "max_rank = 1", "at max_rank: must be a whole number from 2 up, or false (found 1)"),
        (HEAD + "max_rank = true", "at max_rank: must be"),
        (HEAD + 'keeps = ["-atention"]', "'atention' is no block; did you mean 'attention'"),
        (HEAD + "tile_side = 0", "at tile_side"),
        (HEAD + 'may_add_bytes = "no"', "at may_add_bytes: Input should be a valid boolean (found 'no')"),
        (HEAD + 'extends = "gpu"', "no built-in target named 'gpu'"),
        (HEAD + 'extends = "mine.toml"', "it extends itself"),
        (HEAD + 'lacks = "Gemm"', "at lacks: Input should be a valid list"),
        (HEAD + 'lacks = ["Gem"]', "'Gem' is no operator; did you mean 'Gemm'"),
        (HEAD + 'forms = ["planar-conv"]', "at forms: must be a table"),
        (HEAD + "[forms]\nplanar-cnov = true", "did you mean 'planar-conv'"),
        (HEAD + "[forms]\nplanar-conv = 2", "at forms.planar-conv: Input should be True, False or 'tune'"),
        (HEAD + "[forms]\nmax_rank = 4", "move it above the first table"),
        (HEAD + "[prices]\nplanar-conv = nan", "at prices.planar-conv"),
        (HEAD + "[costs]\ncopy_run = -1", "at costs.copy_run: Input should be greater than or equal to 0"),
        (HEAD + "[costs]\nweight = 0", "weight must be 0.001 or more"),
        (HEAD + "[strided]\nSoftmux = 1", "did you mean 'Softmax'"),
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


def test_a_rule_must_exist(workdir, cli):
    ended = cli("optimize", "in.onnx", "out.onnx", "--target", written(HEAD + "[rules]\nconv-in-tile = true"))
    assert (ended.code, "did you mean conv-in-tiles" in ended.err) == (2, True)


def test_a_target_turns_any_rule_off(workdir):
    model = example_model("float[N,3] x: a = Neg(x)  b = Transpose<perm=[0,1]>(a)  y = Exp(b)")
    target = written(HEAD + "[rules]\nDrop_Identity_Perm = false")
    for given, count in (("portable", 0), (target, 1)):
        result = untranspose.optimize(model, verify=False, target=given, passes="remove-no-ops")
        assert result.report.after.transposes == count


def test_a_file_extends_a_file_beside_itself(workdir):
    Path("folder").mkdir()
    Path("folder/base.toml").write_text('format_version = 1\nextends = "npu"\nlacks = ["Gemm", "Tan"]')
    Path("folder/mine.toml").write_text(HEAD + 'extends = "base.toml"\nlacks = ["Abs", "-tan"]')
    mine = load_target("folder/mine.toml")
    assert (mine.lacks, mine.max_rank) == ({"Abs", "Gemm"}, 4)


@pytest.mark.parametrize("name", TARGETS)
def test_a_built_in_file_passes_the_checks_of_any_other(name):
    file = Path(untranspose.__file__).parent / "targets" / f"{name}.toml"
    assert load_target(file) == dataclasses.replace(TARGETS[name], name=file.name)


def test_built_in_targets_start_without_pydantic():
    code = "import sys, untranspose.api.optimizing; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("file", sorted(VERSION_1.iterdir()), ids=lambda file: file.stem)
def test_a_file_of_version_1_keeps_its_meaning(file, workdir):
    """The printed files hold all that the release of version 1 took each built-in target to mean."""
    given = tomli.loads(file.read_text())
    old = tomli.loads((VERSION_1 / f"printed-{given.get('extends', 'portable')}.toml").read_text())
    if given.get("extends") == "npu":  # it follows what has since been learned of that compiler
        old["lacks"] += ["Mish"]
        old["slow_operators"] += ["Attention", "Swish"]
    old |= {key: old[key] | value if isinstance(value, dict) else value for key, value in given.items()}
    new = load_target(file)
    for key in ("lacks", "lacks_types", "ranks", "forms", "prices", "strided", "compiler"):
        assert getattr(new, key) == (set(old[key]) if isinstance(old[key], list) else old[key])
    assert {f"keeps_{block}".replace("-", "_") for block in new.keeps} == {k for k in old if "keeps_" in k and old[k]}
    assert (dataclasses.asdict(new.costs), new.max_rank or False) == (old["costs"], old["max_rank"])
    slow = {*old["slow_operators"], *["DepthToSpace"] * old["slow_depth_to_space"]}
    assert new.slow_operators - {"GroupNormalization"} == slow - {"GroupNormalization"}  # which no rule writes now
    assert (new.tile_side, new.tile_depth) == ((8, 32) if old["image_tiles"] else (1, 1))
    assert new.rules["conv-in-tiles"] == given.get("tiles_convs", False)  # unless it asks, it follows what it extends
    assert new.rules["fuse-layer-norm-early"] != old["turns_normalizations"]
    assert new.rules["hard-swish-by-hard-sigmoid"] == old["gates_by_hard_sigmoid"]
    assert new.rules["respell-mirrored-gelu"] == new.rules["bound-integers-by-clip"] == bool(old["compiler"])
    assert load_target(written(new.to_toml())) == dataclasses.replace(new, name="mine.toml")


def test_a_manifest_finds_its_target_beside_itself_and_an_edit_is_not_resumed(workdir):
    Path("zoo").mkdir()
    manifest, file = Path("zoo/manifest.toml"), Path("zoo/mine.toml").absolute()
    manifest.write_text('format_version = 1\n[models.a]\npath = "../in.onnx"\nflags = { target = "mine.toml" }')
    file.write_text(HEAD + 'extends = "base.toml"')
    journals = []
    for text in (HEAD, HEAD + "max_rank = 3"):
        Path("zoo/base.toml").write_text(text)
        [job] = make_plan(manifest, ZooOptions(), {}).jobs
        assert job.flags["target"] == str(file)
        journals.append(Journal(manifest, [job])._files["a"])
    assert journals[0] != journals[1]
