"""`geoscaffold houses`."""

from pathlib import Path
from typing import Literal

from geoscaffold.errors import InputError, unknown
from geoscaffold.files import claim
from geoscaffold.workers import cores

KIND, VERSION = "houses", 1
MAX_HOUSES, MAX_EPISODES = 100_000, 1_000_000
EVALUATION_EPISODES_PER_HOUSE = 10
EPISODES_PER_WORKER = 500  # fewer are made sooner than a process starts


def houses(
    *,
    out: Path,
    train_houses: int = 200,
    unseen_houses: int = 50,
    episodes_per_house: int = 30,
    val_seen_episodes: int | None = None,
    val_unseen_episodes: int | None = None,
    routes: Literal["long", "short"] = "long",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Generate furnished houses, with episodes and ground truth for train, val_seen and val_unseen.

    Args:
        out: Gets `scenes/` and a folder for each split. The same command resumes an interrupted run.
        train_houses: Houses for train and val_seen.
        unseen_houses: Houses for val_unseen.
        episodes_per_house: Training episodes in each training house.
        val_seen_episodes: New routes in the training houses. By default, as many as val_unseen has.
        val_unseen_episodes: By default 10 for each unseen house, or `--episodes-per-house` if that is fewer.
        routes: `long` is 5 to 12 m through several rooms, with a 3 m success radius. `short` is at least 2.5 m to one
            of three or more landmarks in or near view, with a 1 m radius.
        seed: Decides the houses and the routes.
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
    }
    train_episodes = train_houses * episodes_per_house
    total = train_episodes + val_seen_episodes + val_unseen_episodes
    if workers is None:
        workers = max(1, min(cores(), total // EPISODES_PER_WORKER))
    for name, count in (counts | {"workers": workers}).items():
        if count < 1:
            raise InputError(f"--{name.replace('_', '-')} must be at least 1, not {count}.")
    if train_houses + unseen_houses > MAX_HOUSES or total > MAX_EPISODES:
        raise InputError(f"One run makes at most {MAX_HOUSES:,} houses and {MAX_EPISODES:,} episodes.")
    if routes not in ("long", "short"):
        raise unknown("kind of route", routes, ("long", "short"))

    from geoscaffold.simulators.houses.dataset import Order, build

    seen, unseen = _deal(val_seen_episodes, train_houses), _deal(val_unseen_episodes, unseen_houses)
    orders = [
        *(Order(f"train_{seed}_{i:04}", {"val_seen": n, "train": episodes_per_house}) for i, n in enumerate(seen)),
        *(Order(f"unseen_{seed}_{i:04}", {"val_unseen": n}) for i, n in enumerate(unseen)),
    ]
    out = Path(out)
    with claim(out, KIND, VERSION, counts | {"routes": routes, "seed": seed}, overwrite):
        build(out, orders, routes, workers)
    print(
        f"{out}: {len(orders)} houses with {routes} routes; {train_episodes} train, {val_seen_episodes} val_seen "
        f"and {val_unseen_episodes} val_unseen episodes."
    )


def _deal(total: int, hands: int) -> list[int]:
    return [total // hands + (index < total % hands) for index in range(hands)]
