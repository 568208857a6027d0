"""The `export` command."""

from pathlib import Path


def export(checkpoint: Path, /, *, out: Path, overwrite: bool = False, device: str | None = None) -> None:
    """Write the deploy-only folder of a checkpoint.

    Args:
        checkpoint: A checkpoint of Stage II, or its run's folder.
        out: The folder to write.
        overwrite: Replace an export that is already there.
        device: Where the export is checked against the training model; a GPU if there is one.
    """
    from geoscaffold.export import export_checkpoint

    difference = export_checkpoint(checkpoint, out, overwrite, device)
    print(f"Wrote {out}. Its action logits are within {difference:.1e} of the training model's.")
