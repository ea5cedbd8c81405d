"""An output folder that a command may resume in."""

from pathlib import Path

from hive_mega.errors import UserError, file_errors_explained


def claim_folder(folder: Path, marker: str, arguments: str) -> None:
    """It must be new, empty, or hold a `marker` file from these same arguments, so that nothing is mixed."""
    record = folder / marker
    if record.exists():
        if record.read_text(encoding="utf-8") != arguments:
            raise UserError(f"{folder} was made with other arguments; remove it or choose another --output")
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not this command's; choose another --output")
    with file_errors_explained(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        record.write_text(arguments, encoding="utf-8")
