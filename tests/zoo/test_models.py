"""The project's own zoo."""

import json
import re
from pathlib import Path

from untranspose import zoo
from untranspose.zoo.manifest import read_zoo

MODELS = Path(__file__).parents[2] / "models"

test_model = zoo.make_test(MODELS / "manifest.toml", baseline=MODELS / "baseline.json", local_only=True)


def test_every_model_is_pinned_licensed_and_in_the_baseline():
    jobs = read_zoo(MODELS / "manifest.toml").jobs
    assert all(job.source.sha256 and job.licence for job in jobs)
    assert all(re.fullmatch("[0-9a-f]{40}", job.source.revision) for job in jobs if job.source.huggingface)
    assert [job.name for job in jobs] == list(json.loads((MODELS / "baseline.json").read_bytes())["models"])


def test_every_committed_model_has_a_recipe_and_an_entry():
    recipes = "".join(path.read_text("utf-8") for path in (MODELS / "recipes").glob("*_models.py"))
    files = sorted(path.stem for path in MODELS.glob("*.onnx"))
    assert files == sorted(re.findall(r'"(\w+)": lambda', recipes))
    assert files == [job.name for job in read_zoo(MODELS / "manifest.toml").jobs if job.source.is_local]


def test_committed_models_are_small_and_name_no_source_file():
    contents = [path.read_bytes() for path in MODELS.glob("*.onnx")]
    assert max(map(len, contents)) <= 300_000
    assert sum(map(len, contents)) <= 4_000_000
    assert not any(re.search(rb"site-packages|\w{3}\.py\b|/tmp/", content) for content in contents)
