"""The `export` and `card` commands."""

from pathlib import Path
from typing import Literal

from geoscaffold.errors import InputError, refuse_without, require_positive
from geoscaffold.evaluation import summary as summaries
from geoscaffold.export.card import CARD, evaluation_section, model_card, quantisation_report
from geoscaffold.export.edits import sealed
from geoscaffold.files import check_format, read_json, read_text, taking_paths, write_text

AGREEMENT_STEPS = 300


@taking_paths
def export(
    checkpoint: Path,
    /,
    *,
    out: Path,
    weights: Literal["int8", "int4"] | None = None,
    data: Path | None = None,
    steps: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> None:
    """Write the deploy-only folder of a checkpoint, or quantise one.

    Args:
        checkpoint: A checkpoint of Stage II, or its run's folder. With --weights it may be an export.
        out: The folder to write.
        weights: Quantise the weights, and report their size and how often the action stays the same.
        data: The trajectories on which to compare the actions. By default, walks in generated houses.
        steps: Steps on which to compare them. By default 300.
        overwrite: Replace the files of an export that is already there.
        device: Where the export is checked against the original; a GPU if there is one.
    """
    require_positive(steps=steps)
    if weights is None:
        refuse_without("--weights", data=data, steps=steps)
        from geoscaffold.export.checkpoint import export_checkpoint

        difference = export_checkpoint(checkpoint, out, overwrite, device)
        print(f"Wrote {out}. Its action logits are within {difference:.1e} of the training model's.")
        return

    from geoscaffold.export.shrinking import quantise_export

    measured = quantise_export(checkpoint, out, weights, data, steps or AGREEMENT_STEPS, overwrite, device)
    print(f"Wrote {out}. {quantisation_report(measured)}")


@taking_paths
def card(export: Path, /, *, results: Path) -> None:
    """Add the scores of an evaluation to the end of an export's model card. The export's fingerprint stays the same.

    Args:
        export: An export's folder.
        results: The --out of a `geoscaffold evaluate` of this very export.
    """
    from geoscaffold import bundle
    from geoscaffold.export.folder import held
    from geoscaffold.training.agents import fingerprint

    header, path = bundle.read_header(export), results if results.is_file() else results / "summary.json"
    summary = read_json(path)
    check_format(path, summary, summaries.KIND, summaries.VERSION)
    with held(export):
        if summary["provenance"].get("agent") != fingerprint(export):
            raise InputError(f"{results}: holds the scores of other weights or settings. Evaluate {export} itself.")
        if summary["sr"] is None:
            raise InputError(f"{results}: has no scores, because its episodes have no goals.")
        text = read_text(export / CARD) if (export / CARD).exists() else model_card(header)
        if (section := evaluation_section(summary)) in text.replace("\r\n", "\n"):
            print(f"{export / CARD} has these scores already.")
        else:
            write_text(export / CARD, f"{text}\n{sealed(section)}")
            print(f"Added the scores to {export / CARD}.")
