"""The folder that `answer` and `score-qa` leave, and what they print."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from geoscaffold.data import trained_on
from geoscaffold.data.questions import vsi
from geoscaffold.data.questions.records import Question
from geoscaffold.evaluation.results import PART_NAME, SUMMARY, write_totals
from geoscaffold.outputs import Kind, exactly
from geoscaffold.questions import scanqa
from geoscaffold.questions.scoring import Row, score_rows, summarise
from geoscaffold.text import counted, printable

KIND, SUMMARY_KIND, VERSION = "answers", "answers summary", 1
ANSWERS = "answers.jsonl"
FOLDER = Kind(KIND, VERSION, exactly(PART_NAME, ANSWERS, SUMMARY))
NAMED = 10  # failed videos on screen


def write_results(
    out: Path,
    questions: Sequence[Question],
    answers: Mapping[str, Row],
    provenance: Mapping[str, Any],
    overlap: Row | None = None,
) -> Row:
    rows = score_rows(questions, answers)
    summary = {"kind": SUMMARY_KIND, "version": VERSION, **summarise(questions, rows), "provenance": dict(provenance)}
    if overlap:
        summary[trained_on.KEY] = overlap
    if measured := scanqa.measure(questions, [row["answer"] for row in rows]):
        summary["scanqa"] = measured
    write_totals(out / ANSWERS, rows, summary)
    return summary


def announce(summary: Row, out: Path) -> None:
    frames = " to ".join(str(count) for count in sorted({summary["fewest_frames"], summary["frames"]} - {None}))
    print(f"Questions: {summary['questions']:,}. Videos: {summary['videos']:,}. Frames each: {frames or 'not stated'}.")
    if summary["scored"]:
        _print_table(summary)
    if "scanqa" in summary:
        _print_scanqa(summary["scanqa"])
    print(f"Unparsed answers: {summary['unparsed']:,}. Unanswered: {summary['unanswered']:,}. Both score 0.")
    if trained_on.KEY in summary:
        print(trained_on.statement(summary[trained_on.KEY]))
    if unknown := summary["questions"] - summary["scored"]:
        print(f"Questions with no true answer in the file, and so no score: {unknown:,}.")
    if failed := list(summary["failed_videos"].values()):
        print(f"Missing or broken videos: {len(failed):,}. {SUMMARY} names them all.")
        print("\n".join(f"  {printable(error)}" for error in failed[:NAMED]))
    print(f"Answers: {out / ANSWERS}")


def _print_table(summary: Row) -> None:
    counts: Counter[str] = Counter()
    for kind, count in summary["counts"].items():
        counts[vsi.task_of(kind)] += count
    blind = summary["most_frequent"]
    lines = [(task, f"{counts[task]:,}", mean, blind["tasks"][task]) for task, mean in summary["tasks"].items()]
    lines.append(("Overall (mean of the tasks)", "", summary["overall"], blind["overall"]))
    lines.append(("Mean per question", "", summary["per_question_mean"], blind["per_question_mean"]))
    width = max(len(printable(title)) for title, *_ in lines)
    print(f"{'':{width}}  Questions  Score, %  Most frequent answer, %")
    for title, number, score, baseline in lines:
        print(f"{printable(title):{width}}  {number:>9}  {100 * score:8.1f}  {100 * baseline:23.1f}")
    if bounds := summary["per_question_interval"]:
        print(f"95% interval of the mean per question: {100 * bounds[0]:.1f} to {100 * bounds[1]:.1f}")


def _print_scanqa(measured: Row) -> None:
    print(f"ScanQA's own metrics, times 100, on {counted(measured['questions'], 'question')}:")
    known = {title: measured[name] for name, title in scanqa.TITLES.items() if measured[name] is not None}
    print("  " + ", ".join(f"{title} {100 * value:.1f}" for title, value in known.items()))
    if measured["not_computed"]:
        absent = ", ".join(title for title in scanqa.TITLES.values() if title not in known)
        print(f"  Not computed: {absent}. {printable(measured['not_computed'])}")
