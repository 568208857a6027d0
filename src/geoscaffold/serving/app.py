"""The ASGI application: our API, StreamVLN's and the page, behind one guard and with one form of error."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from geoscaffold.errors import InputError
from geoscaffold.serving import api, site, streamvln
from geoscaffold.serving.access import Access, Guard
from geoscaffold.serving.episodes import Episodes
from geoscaffold.serving.limits import Refusal
from geoscaffold.serving.traffic import Admission, Traffic


class Problem(BaseModel):
    detail: str


def build_app(
    episodes: Episodes,
    access: Access,
    traffic: Traffic,
    name: str,
    header: Mapping[str, Any],
    instruction: str | None = None,
) -> FastAPI:
    """`name` and `header` are the export's; `instruction` is for StreamVLN's client."""
    app = FastAPI(
        title="geoscaffold",
        version=version("geoscaffold"),
        docs_url=None,  # these two pages load their scripts from the internet
        redoc_url=None,
        responses={"4XX": {"model": Problem, "description": "Refused. The episode is as it was."}},
        dependencies=[Depends(HTTPBearer(auto_error=False))] if access.token else [],  # only tells OpenAPI
    )
    app.include_router(api.routes(episodes, name, header))
    app.include_router(streamvln.routes(episodes, instruction))
    app.include_router(site.routes(episodes.engine.navigator.rig))
    app.add_middleware(Admission, traffic=traffic)
    app.add_middleware(Guard, access=access)  # the outer one, so that a stranger's request takes no room

    @app.exception_handler(InputError)
    async def refused(_: Request, error: InputError) -> JSONResponse:
        return (error if isinstance(error, Refusal) else Refusal(422, str(error))).response()

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own reply repeats the input, and fails on input that JSON cannot hold."""
        faults = (f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}." for fault in error.errors()[:5])
        return Refusal(422, " ".join(faults)).response()

    @app.exception_handler(ClientDisconnect)
    async def cut_short(_: Request, __: ClientDisconnect) -> JSONResponse:
        return Refusal(400, "The connection closed before the body had arrived.").response()

    return app
