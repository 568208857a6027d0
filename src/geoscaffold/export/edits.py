"""A model card that its user has written in. Our parts of it are sealed with a checksum, and the rest is theirs."""

import re
import zlib

SEALED = re.compile(r"<!-- geoscaffold ([0-9a-f]{8}) -->\n(.*?)<!-- /geoscaffold -->\n?", re.DOTALL)
OURS = "<!-- geoscaffold ", "| Setting | Value |", "| Rates in % |"  # what shows a part of ours that is not sealed


def sealed(text: str) -> str:
    return f"<!-- geoscaffold {zlib.crc32(text.encode(errors='replace')):08x} -->\n{text}<!-- /geoscaffold -->\n"


def renewed(card: str, facts: str) -> str | None:
    """`card` with `facts` in place of all our parts, or None if one of those has been edited."""
    pieces, end = [], 0
    for part in SEALED.finditer(card):
        if sealed(part[2]).startswith(part[0]):
            pieces.append(card[end : part.start()])
            end = part.end()
    first, *others = *pieces, card[end:]
    if any(sign in piece for piece in (first, *others) for sign in OURS):
        return None
    return "".join([first, sealed(facts), *filter(str.strip, others)]) if others else card
