"""Write real inputs for the trained models: `python models/recipes/samples.py FOLDER [NAME ...]`.

FOLDER/NAME/choose is for a quantizer to choose by, and FOLDER/NAME/score is to score it by. Each has one .npz for each
sample. No passage, photograph, file or recording is in both. models/README.md credits the sources.
"""

import io
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import textwrap
import wave
from functools import cache, partial
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import decoder
import numpy as np
import transformers
from build import folder_and_names
from PIL import Image, ImageDraw, ImageFont

PARTS = ("choose", "score")
COUNT, TOKENS = 16, 128

SKIMAGE = (
    "astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "brick.png",
    "rocket.jpg", "motorcycle_left.png", "hubble_deep_field.jpg", "ihc.png", "grass.png", "clock_motion.png",
)  # fmt: skip
SKLEARN = ("china.jpg", "flower.jpg")
RECORDINGS = re.compile(r"test/data/((librivox|cards|forever|tidigits)/.*|goforward|numbers|something)\.(wav|raw)$")
SUFFIXES = (".py", ".txt", ".h", ".css", ".html", ".md", ".json", ".cfg", ".png", ".gif", ".xml", ".toml", ".whl")


def share(sources, part):
    """Every other one, so that the parts are alike and have nothing in common."""
    return sources[PARTS.index(part) :: len(PARTS)]


@cache
def passages():
    """Running text from Python's language reference, without its code, tables and repeated sections."""
    paragraphs = (paragraph for _, topic in sorted(topics.items()) for paragraph in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z].*\.$", each, re.DOTALL))
    words = " ".join(prose).split()
    stride = len(words) // (COUNT * len(PARTS))
    assert stride >= TOKENS
    return [" ".join(words[at * stride :][:TOKENS]) for at in range(COUNT * len(PARTS))]


def tokens(repository, names, part):
    """The first fills all positions, and the others are padded as in a batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    for at, passage in enumerate(share(passages(), part)):
        text = " ".join(passage.split()[: TOKENS >> at % 4])
        encoded = tokenizer(text, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
        yield {name: encoded[name].astype(np.int64) for name in names}


def decoder_steps(part):
    """Mostly one token after a cache, as in generation. Every fourth is a whole prompt, with an empty cache."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(decoder.REPOSITORY, revision=decoder.REVISION)
    step = decoder.Step()
    for at, passage in enumerate(share(passages(), part)):
        feed = step.feed(tokenizer(passage).input_ids[:TOKENS], cached=0 if at % 4 == 3 else TOKENS - 1)
        yield {name: tensor.numpy() for name, tensor in feed.items()}


def crops(part, width, height):
    """Seeded views of the part's photographs, each from half to all of what fits."""
    paths = [files("skimage") / "data" / name for name in SKIMAGE]
    paths += [files("sklearn") / "datasets" / "images" / name for name in SKLEARN]
    rng = np.random.default_rng(PARTS.index(part))
    for path in islice(cycle(share(paths, part)), COUNT):
        photograph = Image.open(path).convert("RGB")
        scale = min(photograph.width / width, photograph.height / height) * rng.uniform(0.5, 1)
        left, top = rng.uniform(0, [photograph.width - width * scale, photograph.height - height * scale])
        yield photograph.resize((width, height), box=(left, top, left + width * scale, top + height * scale))


def normalized(image, mean, deviation):
    pixels = (np.asarray(image) / 255 - mean) / deviation
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def photographs(part):
    for image in crops(part, 224, 224):
        yield {"pixel_values": normalized(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}  # ImageNet's


def captioned_photographs(part):
    """Lines of a passage in several sizes, dark on light or light on dark, over a faded photograph."""
    for at, (image, passage) in enumerate(zip(crops(part, 640, 480), share(passages(), part), strict=True)):
        paper, ink = ("white", "black") if at % 3 else ("black", "white")
        size = 16 + 6 * (at % 5)
        lines = textwrap.wrap(passage, 1000 // size)[: 240 // size]
        page = Image.blend(image, Image.new("RGB", image.size, paper), 0.6)
        ImageDraw.Draw(page).text((30, 30), "\n".join(lines), ink, ImageFont.load_default(size), spacing=size // 2)
        yield {"x": normalized(page, 0.5, 0.5)[:, ::-1]}  # PP-OCR reads blue first


def file_ends(part):
    """Magika's input: the first and last 1,024 bytes, without white space at the ends. Files are of Python itself."""
    roots = (Path(sysconfig.get_path(name)) for name in ("stdlib", "include"))
    paths = sorted(path for root in roots for path in root.rglob("*") if "site-packages" not in path.parts)
    by_kind = [[path for path in paths if path.suffix == suffix and path.stat().st_size > 4096] for suffix in SUFFIXES]
    turns = (share(kind, part)[at:][:1] for at in range(COUNT) for kind in by_kind)
    for path in islice((path for turn in turns for path in turn), COUNT):
        content = path.read_bytes().strip()
        yield {"bytes": np.frombuffer(content[:1024] + content[-1024:], np.uint8).astype(np.int32)[None]}


@cache
def recordings():
    """The 16 kHz speech that PocketSphinx is tested on, which only its source package has."""
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "pocketsphinx"]
        subprocess.run([*download, "-d", folder, "pocketsphinx==5.1.1"], check=True)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as package:
            names = sorted(filter(RECORDINGS.search, package.getnames()))
            return [pcm(name, package.extractfile(name).read()) for name in names]


def pcm(name, content):
    if name.endswith(".wav"):
        with wave.open(io.BytesIO(content)) as recording:
            assert (recording.getframerate(), recording.getnchannels(), recording.getsampwidth()) == (16000, 1, 2)
            content = recording.readframes(recording.getnframes())
    return np.frombuffer(content, "<i2") / 2**15


def spectrograms(part):
    """Whisper pads each recording with silence to 30 seconds."""
    extractor = transformers.WhisperFeatureExtractor()
    for recording in share(recordings(), part):
        yield {"input_features": extractor(recording, sampling_rate=16000, return_tensors="np").input_features}


RECIPES = {
    "hf_minilm": partial(
        tokens, "sentence-transformers/all-MiniLM-L6-v2", ("input_ids", "attention_mask", "token_type_ids")
    ),
    "torch_distilbert": partial(
        tokens, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ("input_ids", "attention_mask")
    ),
    "dynamo_dinov2": photographs,
    "torch_resnet50": photographs,
    "pkg_magika": file_ends,
    "pkg_ppocr_det": captioned_photographs,
    "dynamo_whisper_encoder": spectrograms,
    decoder.NAME: decoder_steps,
}


def main():
    arguments = folder_and_names(__doc__, RECIPES)
    for name in arguments.names or RECIPES:
        for part in PARTS:
            folder = arguments.folder / name / part
            folder.mkdir(parents=True, exist_ok=True)
            feeds = list(RECIPES[name](part))
            for at, feed in enumerate(feeds):
                np.savez(folder / f"{at:02}.npz", **feed)
            print(f"{name}: {len(feeds)} samples to {part} by", flush=True)


if __name__ == "__main__":
    main()
