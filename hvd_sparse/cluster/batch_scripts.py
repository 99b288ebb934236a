"""`hvd-sparse slurm`: writes the sbatch scripts out, for an installation with no checkout."""

import argparse
import shlex
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# setup.py copies slurm/ into a wheel. An editable installation reads the checkout's.
_SOURCES = (_HERE / "slurm", _HERE.parents[1] / "slurm")
_SITE_FILE = "site.sh"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="it is made if it is missing")
    parser.add_argument(
        "--force", action="store_true", help=f"replace scripts that differ, but never {_SITE_FILE}"
    )


def run(args: argparse.Namespace) -> int:
    folder: Path = args.folder.expanduser()
    try:
        _write_scripts(folder, may_replace=args.force)
    except OSError as error:
        raise ValueError(
            f"Cannot write the scripts to {folder} ({error.strerror}: {error.filename}). Give a"
            " folder that you can write to."
        ) from None
    example = shlex.quote(str(folder / "torchrun.sbatch"))
    print(f"Put your cluster's settings in {folder / _SITE_FILE}, then: sbatch {example} train.py")
    return 0


def _write_scripts(folder: Path, *, may_replace: bool) -> None:
    scripts = _shipped_scripts()
    if (folder / _SITE_FILE).exists():
        del scripts[_SITE_FILE]
    changed = [
        name
        for name, text in scripts.items()
        if (folder / name).exists() and (folder / name).read_bytes() != text
    ]
    if changed and not may_replace:
        raise ValueError(
            f"{folder} has another version of {', '.join(changed)}. Give a new folder, or --force"
            " to replace what differs."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in scripts.items():
        path = folder / name
        if name in changed or not path.exists():
            path.write_bytes(text)
            if text.startswith(b"#!"):  # whoever may read it may run it
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)


def _shipped_scripts() -> dict[str, bytes]:
    for source in _SOURCES:
        if (source / _SITE_FILE).is_file():
            paths = [*source.glob("*.sbatch"), *source.glob("*.sh")]
            return {path.name: path.read_bytes() for path in sorted(paths)}
    raise ValueError(f"This installation lacks {_SOURCES[0]}. Reinstall hvd_sparse.")
