"""Vision-and-language navigation from RGB, with geometry as a training-time scaffold."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from geoscaffold.answering import Answerer
    from geoscaffold.navigator import Navigator

__all__ = ["Answerer", "Navigator"]
_MODULES = {"Answerer": "answering", "Navigator": "navigator"}

# In a source tree without symbolic links, `backbones`, `callbacks` and `configs` are found at its top level.
if not Path(__file__).with_name("configs").is_dir():
    __path__.append(str(Path(__file__).parents[2]))


def __getattr__(name: str) -> Any:
    """Import torch only for those who ask for a model."""
    if name in _MODULES:
        return resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
