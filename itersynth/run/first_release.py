"""What it takes to resume a run that release 0.1.0 stored."""

from pathlib import Path
from typing import Any

from itersynth.files.errors import UserError
from itersynth.files.storage import read_json

# Its RL runs stored these settings. Only the last could change training.
RETIRED = "api_model repair resample_malformed resample_unanswered planner_rubric_share".split()


def check_rubric_share(before: dict[str, Any], path: Path) -> None:
    """To ignore it would change the run's rewards."""
    if before["settings"].get("planner_rubric_share", 1) != 1:
        raise UserError(
            f"{path} has --planner-rubric-share, which is now a reward: see CHANGELOG.md. "
            "Start a new run with that, and with this one's last checkpoint as its model"
        )


def from_first_release(before: dict[str, Any]) -> bool:
    return "shuffle" not in before["settings"]  # a setting that 0.1.0 did not have


def has_constant_rate(out: Path) -> bool:
    """The tiny model's card has gained a decay. A run that began without one goes on without."""
    if not (out / "settings.json").exists() or not (out / "metrics.jsonl").exists():
        return False
    return not read_json(out / "settings.json").get("settings", {}).get("decay_steps")


def read_anew(settings: Any, before: dict[str, Any]) -> set[str]:
    """It misread some files of questions, so a fingerprint can differ though the file does not."""
    if not from_first_release(before):
        return set()
    now = vars(settings)
    started = Path(now["out"], "settings.json").stat().st_mtime
    files = now.keys() & {"data", "eval_data"}

    for name in files:
        path = now[name]
        if path != before["settings"][name] or (path and Path(path).stat().st_mtime > started):
            return set()
    return files
