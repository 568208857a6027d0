"""The `score-qa` command."""

from pathlib import Path
from typing import Any

from geoscaffold.data.questions.records import read_questions, single_turns
from geoscaffold.errors import InputError
from geoscaffold.files import read_text, sha256, taking_paths
from geoscaffold.outputs import claim
from geoscaffold.provenance import Provenance
from geoscaffold.questions import results
from geoscaffold.questions.scoring import read_answers


@taking_paths
def score_qa(
    *, questions: Path, answers: Path, out: Path, exclude: Path | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Score answers by VSI-Bench's official rule, or by exact match for other kinds. A missing answer scores 0.

    ScanQA's questions also get its BLEU, ROUGE-L, METEOR and CIDEr, which need Java.

    Args:
        questions: VSI-Bench (official or Spatial-MLLM's), LLaVA conversations or ScanQA: JSON, JSON Lines or parquet.
        answers: JSON Lines of `id` and `answer`.
        out: The folder for `answers.jsonl` and `summary.json`.
        exclude: A text file of ids to leave out, such as the `pruned_ids.txt` of VSI-Bench's debiased subset.
        overwrite: Replace earlier results in the folder.
    """
    asked, given = single_turns(read_questions(questions)), read_answers(answers)
    ids = {question.id for question in asked}
    if not ids & given.keys():
        raise InputError(f"{answers}: none of its ids, such as {next(iter(given))!r}, is a question of {questions}.")
    if exclude:
        dropped = set(read_text(exclude).split())
        if not ids & dropped:
            raise InputError(f"{exclude}: lists no id of {questions}.")
        asked = [question for question in asked if question.id not in dropped]
    if all(question.truth is None for question in asked):
        raise InputError(f"{questions}: leaves no question with a true answer to score against.")
    settings = {
        "questions_sha256": sha256(questions),
        "answers_sha256": sha256(answers),
        "exclude_sha256": exclude and sha256(exclude),
    }
    strays = len(given.keys() - ids)
    provenance: dict[str, Any] = {"questions_file": str(questions), "answers_file": str(answers), **settings}
    provenance |= {"excluded": len(ids) - len(asked), "answers_to_no_question": strays}
    with claim(out, results.FOLDER, Provenance(settings), overwrite, reads=(questions, answers, exclude)):
        summary = results.write_results(out, asked, given, provenance)
    results.announce(summary, out)
    if strays:
        print(f"Answers left out because their id is not in {questions}: {strays:,}.")
    return summary
