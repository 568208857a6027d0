"""`geoscaffold houses`."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

from geoscaffold.errors import InputError, require_positive, unknown
from geoscaffold.files import taking_paths
from geoscaffold.outputs import Kind, claim
from geoscaffold.provenance import Provenance
from geoscaffold.rig import Rig, named_rig
from geoscaffold.workers import cores

KIND, VERSION = "houses", 1
MAX_HOUSES, MAX_EPISODES = 100_000, 1_000_000
MAX_QUESTIONS, MAX_PICTURE_SIDE = 5_000_000, 2048
EVALUATION_EPISODES_PER_HOUSE, EVALUATION_GROUNDING_PER_HOUSE = 10, 30
EPISODES_PER_WORKER = 500  # fewer are made sooner than a process starts
QUESTIONS_PER_EPISODE = 10  # that take as long to make


@taking_paths
def houses(
    *,
    out: Path,
    train_houses: int = 200,
    unseen_houses: int = 50,
    episodes_per_house: int = 30,
    val_seen_episodes: int | None = None,
    val_unseen_episodes: int | None = None,
    routes: Literal["long", "short"] = "long",
    tours: int = 1,
    questions_per_tour: int = 20,
    grounding_questions: int = 30,
    question_rig: str = "small",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Generate furnished houses, with episodes, ground truth and questions for train, val_seen and val_unseen.

    Args:
        out: Gets `scenes/`, `videos/` and a folder for each split. The same command makes what is missing.
        train_houses: Houses for train and val_seen.
        unseen_houses: Houses for val_unseen.
        episodes_per_house: Training episodes in each training house.
        val_seen_episodes: New routes in the training houses. By default, as many as val_unseen has.
        val_unseen_episodes: By default 10 for each unseen house, or `--episodes-per-house` if that is fewer.
        routes: `long` is 5 to 12 m through several rooms, with a 3 m success radius. `short` is at least 2.5 m to one
            of three or more landmarks in or near view, with a 1 m radius.
        tours: Tour videos of each training house; 0 for none. A validation house gets one at most.
        questions_per_tour: The most questions of VSI-Bench's kinds about each tour.
        grounding_questions: Single-frame questions about each training house; 0 for none. A validation house gets 30
            at most.
        question_rig: The camera of the tours and frames, such as `small` (64x48) or `small,width=320,height=240`.
        seed: Decides the houses, the routes and the questions.
        workers: Processes. By default, one for each core if the job is large enough. The results do not depend on it.
        overwrite: Replace earlier houses in `out`.
    """
    if val_unseen_episodes is None:
        val_unseen_episodes = unseen_houses * min(episodes_per_house, EVALUATION_EPISODES_PER_HOUSE)
    if val_seen_episodes is None:
        val_seen_episodes = val_unseen_episodes
    counts = {
        "train_houses": train_houses,
        "unseen_houses": unseen_houses,
        "episodes_per_house": episodes_per_house,
        "val_unseen_episodes": val_unseen_episodes,
        "val_seen_episodes": val_seen_episodes,
        "questions_per_tour": questions_per_tour,
    }
    train_episodes = train_houses * episodes_per_house
    total = train_episodes + val_seen_episodes + val_unseen_episodes
    questions = train_houses * (tours * questions_per_tour + grounding_questions)
    if workers is None:
        workers = max(1, min(cores(), (total + questions // QUESTIONS_PER_EPISODE) // EPISODES_PER_WORKER))
    require_positive(**counts, workers=workers)
    if train_houses + unseen_houses > MAX_HOUSES or total > MAX_EPISODES:
        raise InputError(f"One run makes at most {MAX_HOUSES:,} houses and {MAX_EPISODES:,} episodes.")
    if min(tours, grounding_questions) < 0:
        raise InputError("--tours and --grounding-questions cannot be negative.")
    if questions > MAX_QUESTIONS:
        raise InputError(f"One run makes at most {MAX_QUESTIONS:,} training questions.")
    rig = _camera(question_rig)
    if routes not in ("long", "short"):
        raise unknown("kind of route", routes, ("long", "short"))

    from geoscaffold.simulators.houses.dataset import Order, build, written
    from geoscaffold.simulators.houses.questions import Quota

    seen, unseen = _deal(val_seen_episodes, train_houses), _deal(val_unseen_episodes, unseen_houses)
    many = Quota(tours, questions_per_tour, grounding_questions, rig)
    few = Quota(min(tours, 1), questions_per_tour, min(grounding_questions, EVALUATION_GROUNDING_PER_HOUSE), rig)
    orders = []
    for i, n in enumerate(seen):
        quotas = {"train": many} | ({"val_seen": few} if i < unseen_houses else {})
        orders.append(Order(f"train_{seed}_{i:04}", {"val_seen": n, "train": episodes_per_house}, quotas))
    orders += [Order(f"unseen_{seed}_{i:04}", {"val_unseen": n}, {"val_unseen": few}) for i, n in enumerate(unseen)]
    asking = {"tours": tours, "grounding_questions": grounding_questions, "question_rig": asdict(rig)}
    job = Provenance(counts | asking | {"routes": routes, "seed": seed})
    with claim(out, Kind(KIND, VERSION, written), job, overwrite) as output:
        edited = build(output, orders, routes, workers)
    print(
        f"{out}: {len(orders)} houses with {routes} routes; {train_episodes} train, {val_seen_episodes} val_seen "
        f"and {val_unseen_episodes} val_unseen episodes."
    )
    for path in edited:
        print(f"{path} has been edited since, and is left as it is.")


def _camera(text: str) -> Rig:
    """Only the camera, and only one that shows enough furniture to ask about."""
    rig = named_rig(text)
    fits = (
        all(16 <= side <= MAX_PICTURE_SIDE for side in (rig.width, rig.height)) and 0.5 <= rig.width / rig.height <= 2
    )
    if not (fits and 45 <= rig.hfov <= 120 and 0.5 <= rig.camera_height <= 1.6):
        raise InputError(
            f"--question-rig needs sides of 16 to {MAX_PICTURE_SIDE} pixels, neither over twice the other, "
            "an hfov of 45 to 120 degrees, and a camera_height of 0.5 to 1.6 m."
        )
    return Rig(rig.width, rig.height, rig.hfov, rig.camera_height)


def _deal(total: int, hands: int) -> list[int]:
    return [total // hands + (index < total % hands) for index in range(hands)]
