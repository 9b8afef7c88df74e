"""Lay out a public data set from a local clone or package file, with its credit and terms."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.common import OUTPUT_DIRECTORY
from benchmarks.datasets.catalog import DATASETS


def describe_source(spec):
    if spec.commit is None:
        return f"the file from `{spec.source}`"
    return f"a clone of github.com/{spec.source} that has commit {spec.commit}"


def extract_source(spec, source_path, directory):
    """Extract the published files into `directory`. A clone's work tree is not read."""
    if source_path.suffix == ".whl":
        shutil.unpack_archive(source_path, directory, "zip")
        return
    if spec.commit is None:
        command = ["dpkg-deb", "--fsys-tarfile", source_path]
    else:
        command = ["git", "-C", source_path, "archive", spec.commit, spec.path, *spec.notice_paths]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as process,
        suppress(tarfile.ReadError),  # a failed command truncates the stream; see its exit code
        tarfile.open(fileobj=process.stdout, mode="r|") as archive,
    ):
        archive.extractall(directory, filter="data")
        process.stdout.read()
    if process.returncode:
        sys.exit(f"Cannot read {source_path}: expected {describe_source(spec)}")


def format_credit(name, spec, extracted_directory):
    sections = [
        f"# {name}",
        f"Credit: {spec.credit}",
        f"Terms: {spec.terms}",
        f"Source: `{spec.path}` in {describe_source(spec)}.",
    ]
    for pattern in spec.notice_paths:
        (path,) = extracted_directory.glob(pattern)
        text = path.read_text(encoding="utf-8", errors="replace")
        sections += [f"## `{path.name}` of the source", f"`````\n{text.strip()}\n`````"]
    return "\n\n".join(sections) + "\n"


def write_dataset(name, source_path, output_directory):
    """Write data set `name` to `output_directory`, which appears only when it is complete."""
    spec = DATASETS[name]
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=output_directory.parent) as temporary_name:
        extracted_directory = Path(temporary_name, "extracted")
        staging_directory = Path(temporary_name, "staging")
        staging_directory.mkdir()
        extract_source(spec, source_path, extracted_directory)
        credit = format_credit(name, spec, extracted_directory)
        data_path = extracted_directory / spec.path
        spec.convert(data_path if data_path.is_dir() else data_path.parent, staging_directory)
        (staging_directory / "CREDIT.md").write_text(credit, encoding="utf-8")
        staging_directory.rename(output_directory)


def main(argv=None):
    sources = (f"  {name:<16}{describe_source(spec)}" for name, spec in DATASETS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.datasets",
        description=__doc__,
        epilog="\n".join(["names and sources:", *sources]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=DATASETS, metavar="NAME")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a clone or a package file")
    parser.add_argument(
        "--out", type=Path, default=OUTPUT_DIRECTORY / "datasets", help="writes OUT/NAME"
    )
    args = parser.parse_args(argv)
    output_directory = args.out / args.name
    if not args.source.exists():
        parser.error(
            f"{args.source} does not exist: expected {describe_source(DATASETS[args.name])}"
        )
    if output_directory.exists():
        parser.error(f"{output_directory} exists: delete it, or pass another --out")
    write_dataset(args.name, args.source, output_directory)
    print(output_directory)


if __name__ == "__main__":
    main()
