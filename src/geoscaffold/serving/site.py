"""The page at `/`, and the generated houses in which it plays the robot."""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from functools import lru_cache
from importlib.resources import files
from io import BytesIO
from threading import Lock
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from fastapi import APIRouter, Path, Query, Response
from PIL import Image
from pydantic import BaseModel, Field

from geoscaffold.extras import naming_extras
from geoscaffold.rig import Rig

if TYPE_CHECKING:
    from geoscaffold.simulators.houses.trial import TrialHouse

FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
POLICY = "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'; base-uri 'none'"
KEPT_HOUSES, MAX_STEPS = 4, 200

Number = Annotated[int, Path(ge=0, le=999_999)]
Routes = Literal["long", "short"]
Place = list[float]  # column and row


class House(BaseModel):
    instruction: str
    plan: str = Field(description="The floor from above, as a PNG in base64. Places are in its pixels.")
    route: list[Place]
    goal: Place
    metres_per_pixel: float
    radius: float = Field(description="Of success, in metres.")
    max_steps: int = MAX_STEPS


class View(BaseModel):
    frame: str = Field(description="A PNG in base64.")
    place: Place
    yaw: float
    distance: float = Field(description="To the goal, in metres.")


def routes(rig: Rig) -> APIRouter:
    router, simulating = APIRouter(tags=["Page"]), Lock()
    for path, (name, kind) in FILES.items():
        response = Response(files(__package__).joinpath("page", name).read_bytes(), media_type=kind)
        response.headers["Content-Security-Policy"] = POLICY
        router.add_api_route(path, _constant(response), include_in_schema=False)

    @lru_cache(KEPT_HOUSES)
    def build(number: int, routes: str) -> "TrialHouse":
        with naming_extras("Walking a generated house", houses_suffice=True):
            from geoscaffold.simulators.houses.trial import TrialHouse
        return TrialHouse(number, routes, rig)

    @router.get("/houses/{number}")
    def house(number: Number, routes: Routes = "long") -> House:
        """A house that no policy was trained in, and a route through it."""
        with simulating:
            made = build(number, routes)
        episode = made.route.episode
        return House(
            instruction=episode.instruction,
            plan=_png(np.where(made.plan.free, 255, 205).astype(np.uint8)),
            route=[_place(made, point) for point in made.route.locations],
            goal=_place(made, episode.goal or episode.start),
            metres_per_pixel=made.plan.cell,
            radius=episode.radius,
        )

    @router.get("/houses/{number}/view")
    def view(
        number: Number,
        routes: Routes = "long",
        actions: Annotated[str, Query(pattern="^[123]*$", max_length=MAX_STEPS)] = "",
    ) -> View:
        """What the camera sees after these actions, such as `1123`."""
        with simulating:
            made = build(number, routes)
            seen = made.after([int(digit) for digit in actions])
        return View(frame=_png(seen.rgb), place=_place(made, seen.position), yaw=seen.yaw, distance=seen.distance)

    return router


def _constant(response: Response) -> Callable[[], Awaitable[Response]]:
    async def reply() -> Response:  # a plain function would wait for a thread
        return response

    return reply


def _place(house: "TrialHouse", point: tuple[float, float, float]) -> Place:
    return [(value - edge) / house.plan.cell for value, edge in zip(point[::2], house.plan.origin, strict=True)]


def _png(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(file := BytesIO(), "PNG", compress_level=1)
    return b64encode(file.getvalue()).decode()
