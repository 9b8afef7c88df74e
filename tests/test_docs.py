"""The manual's commands and code run as they stand, on shrunk presets and small images."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from evolens.core.runs import PRESETS
from tests.runs import draw_parts, read_metrics

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "README.zh.md", *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md")))]
# These run until stopped, or need a server or a second process. Each has tests of its own.
EXCLUDED_COMMANDS = re.compile(r" serve | sweep |--watch|--cluster|--wandb( *$| +#)|devices 2")


def read_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def iterate_commands(page):
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        found = re.match(r"(?:PYTHONPATH=\. )?(?:evolens|python -m src\.cli)( .*)", line)
        if found and not EXCLUDED_COMMANDS.search(found[1]):
            yield shlex.split(found[1], comments=True)


@pytest.fixture(scope="module")
def docs_workspace(tmp_path_factory, weights):
    """The directories that the pages name, and small presets that shadow the packaged ones."""
    directory = tmp_path_factory.mktemp("desk")
    frames = draw_parts(directory / "frames", ["good"], count=40)
    draw_parts(frames, ["stain"], count=110)
    (frames / "stain").rename(frames / "zangwu")
    for seed, name in enumerate(("parts", "fashion", "review"), 1):
        draw_parts(directory / name, ["good", "stain"], count=12, seed=seed)
        (directory / name / "stain").rename(directory / name / "zangwu")
    data = {"root": "frames", "size": 32, "val_fraction": 0.6}
    small = {"generations": 1, "population": 2, "short_images": 32, "final_epochs": 40}
    auto_model = {"candidates": ["b0"], "weights": {"b0": str(weights)}}
    changes = {
        "tabs.yaml": {"model": {"variant": "b0", "levels": [1], "weights": str(weights)}},
        "auto.yaml": {
            "model": {"init_args": auto_model},
            "data": data | {"root": "parts"},
            "folds": 2,
        },
        "mnist.yaml": {"data": data | {"root": "parts"}},
        "search.yaml": small | {"playoff": 0, "strengths": [1], "data": data | {"root": "parts"}},
    }
    changes["search-classic.yaml"] = {"population": 2, "data": {"root": "parts", "size": 12}}
    for name, change in changes.items():
        preset = yaml.safe_load((PRESETS / name).read_text(encoding="utf-8"))
        if not name.startswith("search"):
            change = {"data": data, "trainer": {"max_epochs": 1}} | change
        for key, value in change.items():
            preset[key] = preset.get(key, {}) | value if isinstance(value, dict) else value
        (directory / name).write_text(yaml.safe_dump(preset), encoding="utf-8")
    return directory


@pytest.mark.parametrize("page", [page for page in PAGES if any(iterate_commands(page))])
def test_a_pages_commands_run(evolens, docs_workspace, inline_jobs, tmp_path, monkeypatch, page):
    shutil.copytree(docs_workspace, tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    code = read_code_blocks(page, "python")
    if page == "docs/architecture.md":
        for name in ("parts.py", "mine.py"):
            (tmp_path / name).write_text(code.pop(), encoding="utf-8")
        images = np.random.default_rng(0).integers(0, 256, (40, 32, 32), np.uint8)
        np.savez(tmp_path / "parts", images=images, labels=[0, 1] * 20, serials=range(40))
    if page == "docs/deployment.md":  # it starts from a trained run
        evolens("fit", "--config", "tabs.yaml")
        shutil.copy(tmp_path / "frames/good/part0.png", tmp_path / "frame.png")
    for words in iterate_commands(page):
        if words[:3] == ["fit", "--model", "mine.ResNet"]:
            words += ["--data.size", "32", "--trainer.max_epochs", "1"]
        evolens(*words)
        if words == ["export", "runs/tabs"]:
            shutil.copy(tmp_path / "runs/tabs/model.onnx", tmp_path)
    for example in code:
        exec(example, {})
    if page == "docs/architecture.md":
        for run in ("runs/fit", "runs/parts"):
            evolens("test", run)
            assert read_metrics(tmp_path / run)["parameters"] > 11_000_000


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
