"""Writes an archive of runs on months without labels, from generated images: `python -m tests.stored.make_months NAME`.

The months hold a blank frame, a repeated one and a copy of a test image. One run is stopped, and one has finished.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from PIL import Image

from tests.images import write_classes, write_image
from tests.stored.make import NARROW, SMALLEST, anonymous, arguments
from tests.tiny import losses
from ucl_dist.cli import main
from ucl_dist.experiments.runs import Run

COMMAND = [*arguments(f"-c folder_seq -c mcc memory.capacity=8 {NARROW}"), "data.labelled=labelled"]


def write_runs():
    write_classes(Path("labelled"), "ab")
    for month in (1, 2):
        for i in range(7 + month):
            write_image(Path(f"images/2026-0{month}/{i}.png"), [9, month, i])
    Image.new("RGB", (12, 12)).save("images/2026-01/blank.png")
    shutil.copy("images/2026-01/0.png", "images/2026-01/again.png")
    shutil.copy("labelled/test/a/0.png", "images/2026-02/scored.png")
    Path("smallest.yaml").write_text(SMALLEST.replace("tasks: 3, ", ""))
    assert main([*COMMAND, "train.stop_after=3"]) == main([*COMMAND, "run_dir=finished"]) == 0
    Path("expected.json").write_text(json.dumps(losses(Run(Path("finished")))))
    for folder in Path().rglob("checkpoints"):
        for older in sorted(folder.iterdir())[:-1]:
            older.unlink()
    for config in Path().rglob("config.yaml"):
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), tarfile.open(target, "w:xz") as archive:
        write_runs()
        for name in ("images", "labelled", "smallest.yaml", "expected.json", "runs", "finished"):
            archive.add(name, filter=anonymous)
