"""Writes the archive for today's formats, from generated images: `python -m tests.stored.make NAME`."""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

from tests.images import write_classes
from tests.tiny import PRECISE, Tiny

WORDS = ("folder_split", "lump", "atd", "data.loader=ffcv", *PRECISE, "stream.epochs=1")
SMALLEST = ("model.width=1", "model.projector_hidden=4", "model.projector_dim=4", "model.predictor_hidden=2")


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith("lock") else member


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), tarfile.open(target, "w:xz") as archive:
        tiny = Tiny(write_classes(Path(folder, "images")), Path(folder))
        for run in (
            tiny.train(*WORDS, *SMALLEST, name="finished"),
            tiny.train(*WORDS, *SMALLEST, "train.stop_after=4", name="stopped"),
        ):
            config = run.path / "config.yaml"
            config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text().replace(f"{folder}/", ""))))
        for name in ("shards", "finished", "stopped"):
            archive.add(name, filter=anonymous)
