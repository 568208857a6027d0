"""Writing an export into a folder where its user may keep other things, such as notes, results or a git clone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from geoscaffold.bundle import CHECKSUMS, FILES, HEADER, UNFINISHED, own_files
from geoscaffold.errors import InputError
from geoscaffold.export.card import CARD, FRONT, facts
from geoscaffold.export.edits import renewed, sealed
from geoscaffold.files import LOCK, locked, matching, read_json, read_text, remove, sweep, sync, write_text
from geoscaffold.ledger import GUARD, Ledger

STAGING = ".staging"


@contextmanager
def writing(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those of the export in `out` once the block has finished."""
    if out.is_file():
        raise InputError(f"{out}: is a file, not a folder.")
    with held(out):
        if not (out / HEADER).is_file():
            if matching(out, ["*"]) and not (out / UNFINISHED).exists():
                raise InputError(f"{out}: holds other files. Choose a new or empty folder.")
        elif not overwrite:
            raise InputError(f"{out}: already holds an export. Choose another folder, or pass --overwrite.")
        staging, ledger = out / STAGING, Ledger(out)
        remove(staging)
        sweep(out)
        try:
            staging.mkdir()
            yield staging
            sync(staging)
            if all(_same(out / name, staging / name) for name in (HEADER, CHECKSUMS)) and (out / CARD).exists():
                (staging / CARD).unlink()  # its scores still hold
            else:
                _renew_card(out, facts(read_json(staging / HEADER)), staging / CARD)
            _withdraw(out)
            (staging / HEADER).replace(out / UNFINISHED)
            if (staging / CARD).exists():
                (staging / CARD).replace(out / CARD)
            files = sorted(filter(Path.is_file, staging.rglob("*")))
            ledger.move({path: out / path.relative_to(staging) for path in files})
            ledger.move({out / UNFINISHED: out / HEADER})  # in one step, it is whole and no longer marked
        finally:
            remove(staging)


def discard(folder: Path) -> None:
    """Delete an export, and its folder too unless other things are in it. What its user wrote in the card stays."""
    with held(folder):
        _renew_card(folder, "", folder / CARD)
        _withdraw(folder)
        if (folder / CARD).exists() and read_text(folder / CARD) == f"{FRONT}\n{sealed('')}":
            (folder / CARD).unlink()
    if {path.name for path in folder.iterdir()} == {UNFINISHED, Ledger(folder).path.name}:
        remove(folder)


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and one.read_bytes() == other.read_bytes()


def _renew_card(folder: Path, new_facts: str, destination: Path) -> None:
    """Write the folder's card with `new_facts`, or set it aside if its user's text cannot be told from ours."""
    if not (folder / CARD).exists():
        return
    text = None
    with suppress(InputError):  # it is not UTF-8
        text = read_text(folder / CARD).replace("\r\n", "\n")
        with suppress(InputError, KeyError, TypeError):  # the first release sealed nothing
            if sealed(earlier := facts(read_json(folder / HEADER))) not in text:
                text = text.replace(earlier, sealed(earlier))
        text = renewed(text, new_facts)
    if text is None:
        Ledger(folder).set_aside(folder / CARD)
    else:
        write_text(destination, text)


def _withdraw(folder: Path) -> None:
    """Delete an export's own files, the header first, and leave the folder marked as one that awaits an export."""
    ledger = Ledger(folder)
    if not ledger.path.exists():  # of the first release, or copied without its hidden files
        ledger.add(*reversed(matching(folder, FILES)))
    (folder / UNFINISHED).touch()
    ledger.clear()
    for path in own_files(folder, ".safetensors"):  # which would be loaded in place of the new ones
        ledger.set_aside(path)


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """`locked`, but it leaves no lock file to be published with the export, and no empty folder after a failure."""
    new = not folder.exists()
    try:
        with locked(folder):
            try:
                yield
            finally:
                (folder / GUARD).unlink(missing_ok=True)
                (folder / LOCK).unlink()
    finally:
        if new:
            with suppress(OSError):
                folder.rmdir()
