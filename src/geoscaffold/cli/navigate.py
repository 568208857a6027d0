"""The `navigate` command."""

from json import dumps
from pathlib import Path


def navigate(
    export: str,
    frames: Path,
    /,
    *,
    instruction: str,
    json: bool = False,
    hfov: float | None = None,
    device: str | None = None,
) -> None:
    """Print the action that a policy chooses at each frame of a recording.

    Args:
        export: An export's folder or hub name.
        frames: A folder of images, taken in the order of their numbers, or a video.
        instruction: The route to follow.
        json: Print one JSON object, with `actions` (0 stop, 1 forward, 2 left, 3 right), `names` and `probabilities`.
        hfov: The camera's horizontal field of view in degrees. A wider one than in training is cropped to it.
        device: Where to run; a GPU if there is one.
    """
    from geoscaffold.frames import fit_frame, read_frames
    from geoscaffold.navigator import Navigator

    navigator = Navigator.load(export, device)
    navigator.reset(instruction)
    decisions = []
    for step, rgb in enumerate(read_frames(frames)):
        decision = navigator.decide({0: fit_frame(rgb, navigator.rig, hfov)})[0]
        decisions.append(decision)
        if not json:
            print(f"{step:>4}  {decision.action.name.lower():<8} {decision.probabilities[decision.action]:.0%}")
    if json:
        result = {
            "actions": [int(decision.action) for decision in decisions],
            "names": [decision.action.name.lower() for decision in decisions],
            "probabilities": [decision.probabilities for decision in decisions],
        }
        print(dumps(result))
