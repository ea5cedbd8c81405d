"""A hurried user's slips on a run that has a checkpoint. Each must be refused, with the folder untouched."""

from dataclasses import dataclass, field

from hive_mega.checkpoint.format import list_checkpoints
from tests.support.jobs import SETTINGS, contents, obey_permissions, run_job


@dataclass(frozen=True)
class Slip:
    complaint: str
    settings: dict = field(default_factory=dict)
    stage: int = 3
    path: str | None = None  # In the run, and left with these permissions.
    mode: int = 0

    def __str__(self):
        return self.path or " ".join(map(str, self.settings)) or "stage"

    def assert_refused(self, world, run, ranks=1):
        names = {"newest": list_checkpoints(run)[-1], "oldest": list_checkpoints(run)[0]}
        settings = {key: str(value).format(**names) for key, value in self.settings.items()}
        before, path = contents(run), run / (self.path or "").format(**names)
        permissions = path.stat().st_mode
        path.chmod(self.mode if self.path else permissions)
        try:
            job = run_job(world.command(run, self.stage, SETTINGS | settings), ranks, [obey_permissions])
        finally:
            path.chmod(permissions)
        assert self.complaint in job.refusal() and contents(run) == before


SLIPS = [
    Slip("model.init has an empty value", {"model.init": ""}),
    Slip("holds other weights", {"model.init": "{newest}"}),
    Slip("model.init is", {"model.init": "null"}),
    Slip("model.vision_init is None", {"model.vision_init": "timm/another"}),
    Slip("a branch needs a run.dir of its own", {"run.branch_from": "{oldest}"}),
    Slip("depth.fixed is None", {"depth.fixed": 32}),
    Slip("less than or equal to 4096", {"valid.depths": "[1000000]"}),
    Slip("--stage is 3, not 2", stage=2),
    *(Slip("cannot read", path=path) for path in (".", "checkpoints", "{oldest}", "{newest}/zarr.json")),
    Slip("cannot read", path="config.yaml"),
    Slip("cannot use", path="run.json"),
    Slip("cannot write to", path="metrics.jsonl", mode=0o444),
    Slip("cannot write to", path="checkpoints", mode=0o555),
]
