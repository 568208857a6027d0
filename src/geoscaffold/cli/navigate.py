"""The `navigate` command."""

from contextlib import ExitStack
from json import dumps
from pathlib import Path

from geoscaffold.errors import InputError, refuse_without
from geoscaffold.files import taking_paths


@taking_paths
def navigate(
    export: str,
    frames: Path,
    /,
    *,
    instruction: str | None = None,
    json: bool = False,
    hfov: float | None = None,
    video: Path | None = None,
    overwrite: bool = False,
    device: str | None = None,
    compile: bool | None = None,
) -> None:
    """Print the action that a policy chooses at each frame of a recording.

    Args:
        export: An export's folder or hub name.
        frames: A folder of images, taken in the order of their numbers; a video; or an episode that `serve` recorded.
        instruction: The route to follow. A recorded episode has its own.
        json: Print one JSON object, with `actions` (0 stop, 1 forward, 2 left, 3 right), `names` and `probabilities`.
        hfov: The camera's horizontal field of view in degrees. A wider one than in training is cropped to it.
        video: An .mp4 to write, of what the policy saw and chose.
        overwrite: Replace that video if it exists.
        device: Where to run; a GPU if there is one.
        compile: Compile the policy. By default only on a GPU.
    """
    from tqdm import tqdm

    from geoscaffold.cli.captions import Captions
    from geoscaffold.frames import fit_frame, read_frames, read_rgb, write_video
    from geoscaffold.recording import read_recorded

    if not frames.exists():
        raise InputError(f"{frames}: no such folder or video.")
    if recorded := read_recorded(frames):
        if hfov is not None:
            raise InputError(f"{frames}: was cropped when it was recorded, so --hfov does not apply.")
        frames, instruction = recorded.frames, recorded.instruction if instruction is None else instruction
    if instruction is None:
        raise InputError("Give the route to follow with --instruction.")
    _check_video(video, frames, overwrite)

    from geoscaffold.navigator import Navigator

    navigator = Navigator.load(export, device, compile=compile)
    navigator.reset(instruction)
    decisions = []
    with ExitStack() as stack:
        if video:
            captions = Captions(navigator.rig, instruction)
            add = stack.enter_context(write_video(video, *captions.size, captions.rate))
        source = map(read_rgb, recorded.seen) if recorded else read_frames(frames)
        for step, rgb in enumerate(tqdm(source, unit="frame", delay=2, disable=None if json else True)):
            seen = fit_frame(rgb, navigator.rig, hfov)
            decisions.append(decision := navigator.decide({0: seen})[0])
            line = f"{step:>4}  {decision.action.name.lower():<8} {decision.probabilities[decision.action]:.0%}"
            if recorded and recorded.actions[step] != decision.action:
                navigator.override(recorded.actions[step])  # the next frame shows what the robot did
                line += f"  recorded: {recorded.actions[step].name.lower()}"
            if video:
                add(captions.draw(seen, step, decision))
            if not json:
                print(line)
    if json:
        result = {
            "actions": [int(decision.action) for decision in decisions],
            "names": [decision.action.name.lower() for decision in decisions],
            "probabilities": [decision.probabilities for decision in decisions],
        }
        print(dumps(result | ({"recorded": recorded.actions} if recorded else {})))


def _check_video(video: Path | None, frames: Path, overwrite: bool) -> None:
    if video is None:
        refuse_without("--video", overwrite=overwrite)
    elif video.suffix.lower() != ".mp4" or video.is_dir():
        raise InputError(f"{video}: --video writes an .mp4 file.")
    elif video.exists() and video.samefile(frames):
        raise InputError(f"{video}: is the input. Choose another name for --video.")
    elif video.exists() and not overwrite:
        raise InputError(f"{video}: exists. Choose another name, or pass --overwrite.")
