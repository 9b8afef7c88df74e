import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from evolens.cli import main
from evolens.runtime.printing import create_printer
from evolens.runtime.verdicts import Failure


@pytest.fixture
def frames(tmp_path, encoded, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "=1+1.png": encoded(210),
        "a/x.PNG": encoded(30),
        "b/x.PNG": encoded(35),
        "cut.png": encoded(120)[:200],
        "notes.txt": b"text",
        "正常.bmp": encoded(120, "BMP"),
    }
    for name, data in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(data)
    return files


def read_rows(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_json_output_continues_after_an_invalid_file(grey_model, frames, capsys):
    assert main(["inspect", grey_model, "--json", "in", "absent.png"]) == 1
    rows = read_rows(capsys)
    assert [row.get("label") for row in rows] == ["bright", "dark", "dark", None, "good", None]
    assert list(rows[4]) == [
        *("path", "label", "normal", "unfamiliar", "model", "time", "top"),
        *("score", "novelty", "labels", "regions"),
    ]
    assert list(rows[4]["top"][0]) == ["index", "label", "name", "confidence"]
    assert rows[4]["normal"] is True
    assert datetime.fromisoformat(rows[4]["time"]).tzinfo
    assert list(rows[3]) == ["path", "error"]
    assert "truncated" in rows[3]["error"]


def test_table_output_and_wildcard_expansion(grey_model, frames, capsys):
    assert main(["inspect", grey_model, "in/*.bmp", "--threads", "1"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header.split() == ["verdict", "label", "first", "second", "third", "path"]
    assert row.split()[:2] == ["pass", "good"]
    assert "[1] 正常 normal" in row


def test_control_characters_in_a_path_are_escaped(grey_card, capsys):
    create_printer(grey_card)(Failure("a\x1b[2J\npass", "bad"))
    assert capsys.readouterr().out.splitlines()[1:] == ["error       a\\x1b[2J\\npass: bad"]


def test_csv_is_safe_in_a_spreadsheet(grey_model, frames, capsys, monkeypatch):
    monkeypatch.chdir("in")
    assert main(["inspect", grey_model, ".", "--csv"]) == 1
    text = capsys.readouterr().out
    assert text.startswith("\ufeff")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert (rows[0]["path"], rows[0]["normal"]) == ("'=1+1.png", "False")
    assert rows[3]["error"]
    assert rows[4]["top1_name"] == "正常 normal"


def test_empty_directory_is_an_error(grey_model, tmp_path, capsys):
    assert main(["inspect", grey_model, str(tmp_path), "--json"]) == 1
    assert "no PNG" in read_rows(capsys)[0]["error"]


def test_unreadable_directory_does_not_stop_the_job(grey_model, frames, capsys, monkeypatch):
    def scandir(path, real=os.scandir):
        if Path(path).name == "a":
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert main(["inspect", grey_model, "in", "--json"]) == 1
    *others, last = read_rows(capsys)
    assert len(others) == 4
    assert last == {"path": str(Path("in/a")), "error": "Permission denied"}


def test_sort_keeps_every_reject_once_and_respects_corrections(grey_model, frames, capsys):
    def run_sort():
        main(["inspect", grey_model, "in", "--json", "--sort", "in/review"])
        assert len(read_rows(capsys)) == 5
        copies = Path("in/review").glob("*/*")
        return sorted((path.parent.name, path.read_bytes()) for path in copies)

    dark = sorted(("dark", frames[name]) for name in ("a/x.PNG", "b/x.PNG"))
    assert run_sort() == run_sort() == [("bright", frames["=1+1.png"]), *dark]
    Path("in/review/bright").rename("in/review/good")
    assert run_sort() == [*dark, ("good", frames["=1+1.png"])]
    assert all(Path("in", name).read_bytes() == data for name, data in frames.items())


def test_label_cannot_escape_the_sort_directory(write_model, grey_card, frames):
    write_model(Path("m.onnx"), replace(grey_card, classes=("../dark", "good", "bright")))
    assert main(["inspect", "m.onnx", "in/a", "--sort", "2024"]) == 0
    assert [path.parts for path in Path("2024").glob("*/*")] == [("2024", "_._dark", "x.PNG")]


@pytest.mark.parametrize(
    "args",
    [
        *("", "in --json --csv", "in --threads 0", "in --sort in", "in/cut.png --watch"),
        *("in --reload", "in --heatmaps in", "in --sort out --heatmaps out/maps"),
    ],
)
def test_invalid_arguments_exit_with_2(grey_model, frames, args):
    assert main(["inspect", grey_model, *args.split()]) == 2


def test_single_image_imports_no_heavy_library(grey_model, frames):
    script = (
        "import sys; from evolens.cli import main; code = main(sys.argv[1:]);"
        "heavy = {'torch', 'scipy', 'fastapi', 'jsonargparse', 'rich.console'} & set(sys.modules);"
        "sys.exit(code or ' '.join(heavy) or 0)"
    )
    command = [sys.executable, "-c", script, "inspect", grey_model, "in/a/x.PNG"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (process.returncode, process.stderr) == (0, "")
    assert "过暗" in process.stdout
