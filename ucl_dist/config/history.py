"""The `history` section of the schema. None of its keys is part of a run's identity."""

from ucl_dist.config.section import Location, Section, Weight


class History(Section):
    keep_gib: Weight = 1.0
    """Disk for the whole states at the ends of tasks, from which a run can branch. The newest is always kept."""
    run: Location | None = None
    """The run to branch from. `--from` sets it."""
    task: str | None = None
    """The task at whose end the branch begins. `--task` sets it."""
    size: str | None = None
    """The size preset of the command that launched the run. The command sets it, and tables name it."""
    changes: tuple[str, ...] | None = None
    """The keys that the user set in that command. The command sets it, and tables name those keys."""
