"""The record of how a test run's settings were chosen. It lies in the folder of runs, and tables read it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ucl_dist.experiments.identity import Identity, differences, seeded
from ucl_dist.runtime.storage import digest, read_json, write_json

FORMAT = 1
FOLDER = ".tunings"


@dataclass(frozen=True)
class Choice:
    """One method's best cell."""

    experiment: Identity  # of its test runs, whatever their seed
    varied: list[str]  # the keys in which its cells differed
    cells: int
    seeds: int
    protocol: str
    share: float  # of the training images, that were held out

    def is_for(self, identity: Identity) -> bool:
        return differences(identity, self.experiment, shared_keys_only=True).keys() <= seeded(identity)


def write_choices(home: Path, choices: Sequence[Choice]) -> None:
    entries = [asdict(choice) for choice in choices]
    write_json(home / FOLDER / f"{digest(entries)[:12]}.json", {"format": FORMAT, "choices": entries})


def read_choices(home: Path) -> list[Choice]:
    """Read the choices, the newest first."""
    paths = sorted(home.glob(f"{FOLDER}/*.json"), key=lambda path: -path.stat().st_mtime)
    return [Choice(**entry) for path in paths for entry in read_json(path, FORMAT)["choices"]]
