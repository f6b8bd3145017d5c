import random

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from untranspose.errors import BadInputError
from untranspose.ir import load
from untranspose.passes import Context, Dumper, Pass, Printer, build_pipeline
from untranspose.passes.diff import unified_diff

from support import assert_same, parse

MODEL = parse("g (float[2,64] x) => (float[2,64] y) { a = Identity(x)  idle = Neg(x)  y = MatMul(a, w) }")
MODEL.graph.initializer.append(numpy_helper.from_array(np.random.default_rng(0).random((64, 64), "f"), "w"))


def dump(folder, passes="remove-dead,merge-duplicates,remove-no-ops", source=MODEL):
    build_pipeline(passes).run(load(source), Context(), [Dumper(folder)])
    return sorted(path.name for path in folder.iterdir())


def test_each_change_leaves_a_model_a_text_and_a_diff(tmp_path):
    folder = tmp_path / "new" / "dumps"
    changes = [f"{stem}.{kind}" for stem in ("01-remove-dead", "02-remove-no-ops") for kind in ("diff", "onnx", "txt")]
    assert dump(folder) == ["00-input.onnx", "00-input.txt", *changes, "summary.txt", "weights.data"]
    assert (folder / "weights.data").stat().st_size == 64 * 64 * 4
    for path in folder.glob("*.onnx"):
        assert_same(MODEL, onnx.load(path))
    edits = [line for line in (folder / "01-remove-dead.diff").read_text().splitlines()[2:] if line[0] in "+-"]
    assert edits == ["-  idle: float[2,64] = Neg(x)"]
    row = (folder / "summary.txt").read_text().splitlines()[4].split()
    assert [*row[:2], *row[3:5], row[-1]] == ["1", "remove-dead", "2", "(-1)", "01-remove-dead"]


def test_a_new_run_removes_the_old_dumps_and_nothing_else(tmp_path):
    mine = ["07-my-model.onnx", "notes.txt", "weights.data"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    dump(tmp_path)
    assert dump(tmp_path, "") == sorted(["00-input.onnx", "00-input.txt", "summary.txt", "weights.1.data", *mine])
    assert all((tmp_path / name).read_text() == "mine" for name in mine)


def test_a_copy_of_a_dump_keeps_its_weights(tmp_path):
    dump(tmp_path)
    (tmp_path / "01-remove-dead.onnx").rename(tmp_path / "kept.onnx")
    assert "weights.1.data" in dump(tmp_path, source=tmp_path / "kept.onnx")
    assert_same(MODEL, onnx.load(tmp_path / "kept.onnx"))


def test_dumps_never_replace_the_input(tmp_path):
    files = dump(tmp_path)
    with pytest.raises(BadInputError, match="would replace the input"):
        dump(tmp_path, source=tmp_path / "01-remove-dead.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == files


@pytest.mark.parametrize("name", ["summary.txt", "00-input.onnx"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        with pytest.raises(BadInputError, match="is in the way"):
            dump(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_is_no_dump_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInputError, match="cannot write dumps"):
        dump(tmp_path / "file")


def test_the_name_of_a_pass_stays_inside_the_folder(tmp_path):
    class Odd(Pass):
        name = "x/../../up\n"
        after_loop = True

        def run(self, model, context):
            model.graph.sink.touch()

    assert "01-x-up.onnx" in dump(tmp_path / "dumps", [Odd()])
    assert [path.name for path in tmp_path.iterdir()] == ["dumps"]


def test_print_after():
    pipeline, printed = build_pipeline("remove-dead,merge-duplicates,remove-no-ops"), []
    pipeline.run(load(MODEL), Context(), [Printer(["Remove_No_Ops,merge-duplicates"], pipeline.names, printed.append)])
    assert [text.splitlines()[0] for text in printed] == [
        "# after merge-duplicates (step 2), which changed nothing",
        "# after remove-no-ops (step 3)",
    ]
    assert "y: float[2,64] = MatMul(x, w)" in printed[1]
    with pytest.raises(BadInputError, match="did you mean remove-dead"):
        Printer(["remove-ded"], pipeline.names, print)


def patched(old, diff):
    new, position = [], 0
    for line in diff.splitlines()[2:]:
        if line.startswith("@@"):
            start, count = map(int, line.split()[1][1:].split(","))
            new, position = new + old[position : start - bool(count)], start - bool(count)
            continue
        if line[0] != "+":
            assert old[position] == line[1:]
            position += 1
        if line[0] != "-":
            new.append(line[1:])
    return new + old[position:]


def test_a_diff_turns_the_old_text_into_the_new():
    rng = random.Random(0)
    for _ in range(500):
        old = [f"line {rng.randrange(25)}" for _ in range(rng.randrange(30))]
        new = [line if rng.random() < 0.8 else f"line {rng.randrange(40)}" for line in old if rng.random() < 0.9]
        assert patched(old, unified_diff("\n".join(old), "\n".join(new))) == new


def test_a_diff_of_a_large_text_shows_only_what_changed():
    old = [f"v{number} = Relu(v{number - 1})" for number in range(50_000)]
    diff = unified_diff("\n".join(old), "\n".join(old[::2])).splitlines()[2:]
    assert [line[1:] for line in diff if line[0] in "+-"] == old[1::2]
