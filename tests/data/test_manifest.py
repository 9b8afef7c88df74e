import pytest

from evolens.core.errors import EvolensError
from evolens.data.layouts.reader import read_layout
from evolens.data.manifest import Manifest, Row
from evolens.data.pipeline import load_dataset
from evolens.data.settings import DataSettings
from tests.data.shots import write_parts

TEXT = "path,label,group,split\n正常/a 1.png,正常,7,train\n过暗/b.png,过暗,,val\n"
ROWS = [Row("正常/a 1.png", "正常", "7", "train"), Row("过暗/b.png", "过暗", "", "val")]
DIALECTS = {
    "plain": TEXT.encode(),
    "bom and crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "chinese windows": TEXT.encode("gbk"),
    "unicode text": TEXT.replace(",", "\t").encode("utf-16"),
    "semicolons": f"sep=;\n{TEXT.replace(',', ';')}".encode(),
    "title and empty rows": f"Line 3,,,\n\n{TEXT},,,\n\n".encode(),
    "typed": TEXT.replace(",", " , ").replace("path", "Path").replace("val", "Validation").encode(),
    "backslashes": TEXT.replace("/", "\\").encode(),
    "more columns": TEXT.replace("\n", ",note,\n").encode(),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_spreadsheet_dialects_are_read(tmp_path, dialect):
    (tmp_path / "m.csv").write_bytes(DIALECTS[dialect])
    assert Manifest.read(tmp_path / "m.csv").rows == ROWS


@pytest.mark.parametrize("label", ["Kratzer groß", "rayé", "Überbelichtet", "décalée à gauche"])
def test_windows_1252_is_decoded(tmp_path, label):
    (tmp_path / "m.csv").write_bytes(f"path;label\na.png;{label}\n".encode("cp1252"))
    assert Manifest.read(tmp_path / "m.csv").rows == [Row("a.png", label)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("path,label,label\na.png,ok,bad", "twice"),
        ("path,label\na.png,ok\nb.png,", "line 3 needs"),
        ("path,label\na,1.png,ok", "line 2 has more cells"),
        ("path,label,split\na.png,ok,tset", "'tset'"),
        ('path,label\n"a.png,ok\nb.png,ok', "quotation mark"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, cause):
    (tmp_path / "m.csv").write_text(text, encoding="utf-8")
    with pytest.raises(EvolensError, match=cause):
        Manifest.read(tmp_path / "m.csv")


def test_written_text_stays_text_and_reads_back(tmp_path):
    rows = [Row("=1+1.png", "-x", "0;=A1", "test"), Row('a,"b".png', "'正常", "1", "train")]
    Manifest(rows).write(tmp_path / "m.csv")
    assert "'=1+1.png,'-x,0;'=A1" in (tmp_path / "m.csv").read_text(encoding="utf-8")
    assert Manifest.read(tmp_path / "m.csv").rows == rows


def test_typed_labels_join_their_class(tmp_path):
    text = "path,label\n1.png,good\n2.png,Good\n3.png,good\n3.png,good\n4.png,a\n5.png,A\n"
    text += "6.png,1\n7.png,1.0\n"
    (tmp_path / "m.csv").write_text(text, encoding="utf-8")
    labels = [row.label for row in read_layout(tmp_path / "m.csv")[0].rows]
    assert labels == ["1", "1", "A", "a", "good", "good", "good"]


def test_given_groups_and_splits_are_respected(tmp_path):
    write_parts(tmp_path, {"images": 32})
    labels, splits = ["bad", "ok"] * 16, ["test"] * 8 + ["train"] * 24
    lines = [f"{seed:03d}.png,{labels[seed]},p{seed // 4},{splits[seed]}" for seed in range(32)]
    (tmp_path / "m.csv").write_text("\n".join(["path,label,group,split", *lines]), encoding="utf-8")
    rows = load_dataset(DataSettings(root=str(tmp_path / "m.csv"))).manifest.rows
    assert len({(int(row.path[:3]) // 4, row.group, row.split) for row in rows}) == 8
    assert sorted(int(row.path[:3]) for row in rows if row.split == "test") == list(range(8))
    assert sum(row.split == "val" for row in rows) == 4
