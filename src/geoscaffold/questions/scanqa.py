"""ScanQA's text metrics, as its official scorer computes them: by pycocoevalcap, on Stanford's PTB tokens."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from geoscaffold.data.questions.records import SCANQA, Question

BLEU = {f"bleu_{order}": f"BLEU-{order}" for order in range(1, 5)}
TITLES = {"exact_match": "EM@1", **BLEU, "rouge_l": "ROUGE-L", "meteor": "METEOR", "cider": "CIDEr"}
AGAIN = "Then run the same command again, which keeps the answers."

Texts = dict[int, list[str]]  # for each question


class Unavailable(Exception):
    """Why the remaining metrics cannot be had."""


def measure(questions: Sequence[Question], answers: Sequence[str | None]) -> dict[str, Any] | None:
    """Over the ScanQA questions that have true answers, if any. A metric that cannot be had is None, never a guess."""
    truths, said = [], []
    for question, answer in zip(questions, answers, strict=True):
        if question.kind == SCANQA and question.truth is not None:
            truths.append([question.truth, *question.alternatives])
            said.append(answer or "")
    if not truths:
        return None
    measured: dict[str, Any] = {"questions": len(truths), **dict.fromkeys(TITLES), "not_computed": None}
    measured["exact_match"] = fmean(answer in right for answer, right in zip(said, truths, strict=True))
    try:
        for name, value in _overlaps(_tokenised(truths), _tokenised([[answer] for answer in said])):
            measured[name] = float(value)
    except Unavailable as cause:
        measured["not_computed"] = str(cause)
    return measured


def _overlaps(truths: Texts, said: Texts) -> Iterator[tuple[str, float]]:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    if not any(map(any, truths.values())):
        raise Unavailable("The true answers hold nothing but punctuation.")
    yield from zip(BLEU, Bleu(len(BLEU)).compute_score(truths, said, verbose=0)[0], strict=True)
    yield "rouge_l", Rouge().compute_score(truths, said)[0]
    yield "cider", Cider().compute_score(truths, said)[0]
    yield "meteor", _meteor(truths, said)


def _tokenised(groups: Sequence[Sequence[str]]) -> Texts:
    """The library's tokenizer, through a pipe. Its own wrapper writes into its install, and ignores a failure."""
    from pycocoevalcap.tokenizer import ptbtokenizer

    if not shutil.which("java"):
        raise Unavailable(f"They need Java. Install it, as with `apt install default-jre-headless`. {AGAIN}")
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    # Any kind of line break within a text would pair all later answers with the wrong questions.
    texts = [" ".join(text.split()) + "\n" for group in groups for text in group]
    run = subprocess.run(command, input="".join(texts), capture_output=True, encoding="utf-8", errors="replace")
    lines = run.stdout.splitlines()
    if run.returncode:
        reason = " ".join((run.stderr or run.stdout).split())[:200]
        raise Unavailable(f"Java failed with status {run.returncode} ({reason}). Repair it. {AGAIN}")
    if len(lines) != len(texts):
        raise Unavailable(f"The tokenizer gave {len(lines):,} lines for {len(texts):,} texts.")
    words = (" ".join(w for w in line.rstrip().split(" ") if w not in ptbtokenizer.PUNCTUATIONS) for line in lines)
    return {number: list(islice(words, len(group))) for number, group in enumerate(groups)}


def _meteor(truths: Texts, said: Texts) -> float:
    from pycocoevalcap.meteor.meteor import Meteor

    scorer = Meteor()
    try:
        with scorer.meteor_p:
            return scorer.compute_score(truths, said)[0]
    except (OSError, ValueError):
        raise Unavailable(f"Its Java program ended early. See that it can have 2 GB of memory. {AGAIN}") from None
    finally:
        if scorer.lock.locked():  # after a failure or Ctrl-C; its destructor would wait for ever
            scorer.lock.release()
