"""Vision-and-language navigation from RGB, with geometry as a training-time scaffold."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from geoscaffold.navigator import Navigator

__all__ = ["Navigator"]


def __getattr__(name: str) -> Any:
    """Import torch only for those who ask for the navigator."""
    if name == "Navigator":
        from geoscaffold.navigator import Navigator

        return Navigator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
