"""StreamVLN's `/eval_vln`, for its Go2 client. That client sends no id, so each address has one episode."""

import asyncio
from typing import Annotated
from weakref import WeakValueDictionary

from fastapi import APIRouter, File, Form, Request
from pydantic import BaseModel, StrictBool, ValidationError

from geoscaffold.errors import InputError
from geoscaffold.serving.api import Instruction, peer
from geoscaffold.serving.episodes import Episodes
from geoscaffold.serving.limits import Refusal, Upload

FORWARD_STEP, TURN_ANGLE = 0.25, 15  # fixed in the client's source


class Flags(BaseModel):
    reset: StrictBool


class Turn(BaseModel):
    action: list[int]


def routes(episodes: Episodes, instruction: str | None) -> APIRouter:
    router = APIRouter(tags=["StreamVLN"])
    queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # of addresses with a request under way
    if instruction is not None:
        instruction = episodes.engine.checked(instruction)

    @router.post("/eval_vln")
    async def eval_vln(
        image: Annotated[bytes, File(description="A JPEG with red and blue swapped.")],
        flags: Annotated[str, Form(alias="json", examples=['{"reset": true}'])],
        request: Request,
    ) -> Turn:
        """One turn of the policy. After a STOP the reply is `[0]` until the next reset."""
        try:
            reset = Flags.model_validate_json(flags).reset
        except ValidationError:
            raise InputError('The part `json` must be {"reset": true} or {"reset": false}.') from None
        if instruction is None:
            raise Refusal(409, "No instruction is set. Serve with --instruction, or PUT /eval_vln/instruction.")
        id = f"streamvln@{peer(request)}"  # no id of our API has an @
        async with queues.setdefault(id, asyncio.Lock()):  # frames and resets take effect in the order of arrival
            rgb = await episodes.decode(Upload(image, episodes.hfov, swapped=True))
            if reset:
                episodes.start(id, peer(request), instruction, anew=True)
            elif id not in episodes.live():
                raise Refusal(409, 'This address has no episode, or it has expired. Begin with {"reset": true}.')
            return Turn(action=[int(action) for action in await episodes.turn(id, rgb)])

    @router.put("/eval_vln/instruction")
    async def set_instruction(body: Instruction) -> Instruction:
        """Set the instruction of the episodes that begin from now on."""
        nonlocal instruction
        instruction = episodes.engine.checked(body.instruction)
        return Instruction(instruction=instruction)

    return router
