import subprocess
from dataclasses import replace

import pytest

from benchmarks.datasets.__main__ import main
from benchmarks.datasets.catalog import DATASETS
from tests.data.layouts.trees import (
    draw_mask,
    save_image,
    summarize_layout,
    write_images,
    write_lines,
)


def test_a_dataset_is_laid_out_from_the_pinned_commit(tmp_path, monkeypatch):
    clone, spec = tmp_path / "clone", DATASETS["kolektor"]
    for split in ("train", "test"):
        write_images(clone / spec.path, [split], 3)
        for index in range(3):
            mask = draw_mask(index) * (index == 0)
            save_image(clone / spec.path / split / f"{index}_GT.png", mask)
    write_lines(clone / spec.notice_paths[0], "upstream notice")
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ("init", "add .", "commit --no-gpg-sign -m data", "rm -r ."):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    args = ["kolektor", str(clone), "--out", str(tmp_path / "out")]

    with pytest.raises(SystemExit, match=f"has commit {spec.commit}"):
        main(args)
    assert list((tmp_path / "out").iterdir()) == []

    monkeypatch.setitem(DATASETS, "kolektor", replace(spec, commit="HEAD"))
    main(args)
    counts, _ = summarize_layout(tmp_path / "out/kolektor")
    assert counts == {"train/good": 2, "train/faulty": 1, "test/good": 2, "test/faulty": 1}
    credit = (tmp_path / "out/kolektor/CREDIT.md").read_text(encoding="utf-8")
    assert all(text in credit for text in (spec.credit, spec.terms, "upstream notice"))
