from evolens.core.file_discovery import find_images
from tests.core.encoding import draw_texture, encode


def test_ignored_names_and_symlink_cycles_are_skipped(tmp_path):
    for name in "a/b/1.PNG", "a/._1.png", "a/1.txt", "__MACOSX/1.png", ".ipynb_checkpoints/1.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/parent").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    assert list(find_images(tmp_path)) == [tmp_path / "a/b/1.PNG"]
    errors = []
    assert list(find_images(tmp_path / "missing", errors.append)) == []
    assert isinstance(errors[0], FileNotFoundError)


def test_unsupported_formats_and_files_without_a_suffix_are_listed(tmp_path):
    png = encode(draw_texture(0), "PNG")
    images = {"IM0001": bytes(128) + b"DICM", "a.HEIC": b"", "b.nef": b"", "frame.0001": png}
    others = {"LICENSE": b"Permission is granted", "frame.png.part": png, "log.1": b"BMW line 2"}
    for name, data in (images | others).items():
        (tmp_path / name).write_bytes(data)
    assert [path.name for path in find_images(tmp_path)] == list(images)
