"""Our API: start an episode, post frames, end it."""

import secrets
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from geoscaffold.rig import Action, Rig
from geoscaffold.schedule import MAX_INSTRUCTION
from geoscaffold.serving import limits
from geoscaffold.serving.episodes import Episodes

BINARY = {"schema": {"type": "string", "format": "binary"}}
IMAGE_BODY = {"required": True, "content": dict.fromkeys(["image/jpeg", "image/png", "image/webp"], BINARY)}


class Instruction(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    instruction: str = Field(min_length=1, max_length=MAX_INSTRUCTION, examples=["Walk to the sofa and stop."])


class Start(Instruction):
    hfov: float | None = Field(None, gt=0, lt=180, description="The camera's horizontal field of view in degrees.")
    id: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_-]{8,64}$", description="A random id of your own makes this safe to repeat."
    )


class Started(BaseModel):
    id: str
    instruction: str


class Listed(Started):
    client: str = Field(description="The address that started it.")
    steps: int
    stopped: bool = Field(description="Whether the policy has chosen STOP.")
    idle_seconds: float


class Step(BaseModel):
    step: int
    action: int = Field(description="0 stop, 1 forward, 2 left, 3 right.")
    name: str
    probabilities: tuple[float, ...] = Field(description="Of the four actions, in their order.")
    latency_ms: float = Field(description="From the frame's last byte to the action: decoding, waiting and the policy.")


class Health(BaseModel):
    status: Literal["ready"] = "ready"
    episodes: int
    frames: int = Field(description="Frames that the policy has seen.")
    batches: int = Field(description="The batches in which it saw them.")


class Model(BaseModel):
    name: str
    backbone: str
    methods: list[str]
    weights: str
    device: str
    actions: list[str]
    actions_per_turn: int
    rig: Rig
    limits: dict[str, int | float]


def peer(request: Request) -> str:
    return request.client.host if request.client else ""


def routes(episodes: Episodes, name: str, header: Mapping[str, Any]) -> APIRouter:
    router, engine = APIRouter(), episodes.engine
    settings = engine.navigator.policy.settings
    dtype = str(engine.navigator.policy.backbone.decoder.dtype).removeprefix("torch.")

    @router.get("/health")
    async def health() -> Health:
        """The server listens only once it has warmed up."""
        return Health(episodes=len(episodes.live()), frames=engine.frames, batches=engine.batches)

    @router.get("/model")
    async def model() -> Model:
        """The policy, the camera and steps that it assumes, and the server's limits."""
        return Model(
            name=name,
            backbone=settings.backbone,
            methods=list(settings.methods),
            weights=header.get("quantisation", {}).get("weights", dtype),
            device=str(engine.navigator.device),
            actions=[action.name.lower() for action in Action],
            actions_per_turn=settings.dialogue.actions_per_turn,
            rig=settings.rig,
            limits={
                "body_bytes": limits.MAX_BODY_BYTES,
                "pixels": limits.MAX_PIXELS,
                "instruction_characters": MAX_INSTRUCTION,
                "prompt_tokens": engine.max_prompt_tokens,
                "episodes": episodes.capacity,
                "idle_seconds": episodes.idle_seconds,
            },
        )

    @router.get("/episodes")
    async def list_episodes() -> list[Listed]:
        """Every episode, StreamVLN's too. The latest to be heard from come first."""
        return [
            Listed(
                id=episode.id,
                instruction=episode.instruction,
                client=episode.client,
                steps=episode.steps,
                stopped=episode.progress is None,
                idle_seconds=round(episode.idle_seconds, 1),
            )
            for episode in episodes.live().values()
        ]

    @router.post("/episodes", status_code=201)
    async def start_episode(start: Start, request: Request) -> Started:
        episode = episodes.start(start.id or secrets.token_hex(16), peer(request), start.instruction, start.hfov)
        return Started(id=episode.id, instruction=episode.instruction)

    @router.post("/episodes/{id}/frames", openapi_extra={"requestBody": IMAGE_BODY})
    async def post_frame(id: str, step: Annotated[int, Query(ge=0)], request: Request) -> Step:
        """The body is one image, and `step` counts frames from 0. After a lost reply, send the same request again."""
        data = await request.body()
        began = time.perf_counter()
        decision = await episodes.step(id, step, data)
        return Step(
            step=step,
            action=decision.action,
            name=decision.action.name.lower(),
            probabilities=decision.probabilities,
            latency_ms=round(1000 * (time.perf_counter() - began), 3),
        )

    @router.delete("/episodes/{id}", status_code=204)
    async def end_episode(id: str) -> None:
        await episodes.end(id)

    return router
