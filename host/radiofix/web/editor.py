"""The HTTP routes of the site editor, the page on which a site is set up by drawing."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ValidationError

from ..errors import RadiofixError, describe_os_error
from ..io.files import write_atomically
from ..provisioning.gateways import may_be_only_gateway
from ..site import Site
from ..site.anchor_estimates import load_pending_estimates
from ..site.edit_history import EditHistory
from . import edits
from .server import MAX_UPLOAD_BYTES, MapServer

type ComputeForecast = Callable[[Site, int], dict[str, Any]]  # from a site and a floor number to a JSON response
_FLOOR_PARAMETER = r"{floor:-?\d{1,4}}"


class _OperationReference(BaseModel):
    """The body of an undo or redo request."""

    id: str


async def _parse_body[Body: BaseModel](request: web.Request, model: type[Body]) -> Body:
    """Return the request's JSON body as a `model`. Raises RadiofixError if its type or content is invalid."""
    if request.content_type != "application/json":  # a cross-origin form cannot send this type
        raise RadiofixError(f"Content-Type is {request.content_type}; it must be application/json.")
    try:
        return model.model_validate_json(await request.read())
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        if location[:1] == ("points",):
            raise RadiofixError("A point is too far from the origin, or there are too many points.") from None
        raise RadiofixError(f"The request's {location[0] if location else 'JSON'} is missing or invalid.") from None


class _EditorRoutes:
    """The request handlers. They run on the server's event loop, so operations never overlap."""

    def __init__(self, site: Site, history: EditHistory, server: MapServer, compute_forecast: ComputeForecast) -> None:
        self._compute_forecast = compute_forecast
        self._site = site
        self._history = history
        self._server = server
        self._publish_site()

    def get_state(self, _time_s: float | None) -> dict[str, Any]:
        """Return the page's state, after loading any change that another program made to the file."""
        # While the file is invalid, the page shows the last valid site, and an edit reports the error.
        with contextlib.suppress(RadiofixError, OSError):
            if self._history.reload_if_changed():
                self._publish_site()
        return self._server.state

    async def handle_edit(self, request: web.Request) -> web.StreamResponse:
        """Apply the `Edit` in the request's body."""
        edit = await _parse_body(request, edits.Edit)
        return self._run_operation(
            lambda: self._history.apply(
                edit.id, edit.revision, lambda document: edits.apply_edit(self._site, document, edit)
            )
        )

    async def handle_undo_or_redo(self, request: web.Request) -> web.StreamResponse:
        """Undo or redo the operation that the request's body names."""
        reference = await _parse_body(request, _OperationReference)
        move_operation = self._history.undo if request.match_info["direction"] == "undo" else self._history.redo
        return self._run_operation(lambda: move_operation(reference.id))

    async def handle_plan_upload(self, request: web.Request) -> web.StreamResponse:
        """Store the request's body as a floor's image. The previous image's file stays, for undo."""
        if not request.content_type.startswith("image/"):  # a cross-origin form cannot send this type
            raise RadiofixError("The file is not a PNG, JPEG, WebP or GIF image.")
        try:
            data = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise RadiofixError(f"The image is larger than the limit of {MAX_UPLOAD_BYTES // 10**6} MB.") from None
        floor_number = self._get_floor_number(request)
        extension, size_px = edits.inspect_image(data)
        operation_id = request.query.get("id")
        revision = request.query.get("revision", "")
        if not operation_id:
            raise RadiofixError("The request's id is missing.")
        paths = (self._site.directory / f"plan-{number}.{extension}" for number in itertools.count(1))
        path = next(path for path in paths if not path.exists())

        def store_image() -> int:
            write_atomically(path, data)
            try:
                return self._history.apply(
                    operation_id,
                    revision,
                    lambda document: edits.set_plan_image(self._site, document, floor_number, path.name, size_px),
                )
            finally:  # a rejected or repeated request leaves no file
                if all(floor.plan != path.name for floor in self._site.floors):
                    path.unlink()

        return self._run_operation(store_image)

    async def handle_forecast(self, request: web.Request) -> web.StreamResponse:
        """Send the modelled error on a floor, with the anchors that have a position."""
        floor_number = self._get_floor_number(request)
        if not self._site.positioned_anchors:
            raise RadiofixError("A forecast needs an anchor with a position.")
        # A copy, since an edit may run while the thread computes.
        site = self._site.model_copy(update={"anchors": self._site.positioned_anchors})
        return web.json_response(await asyncio.to_thread(self._compute_forecast, site, floor_number))

    async def handle_gateway_check(self, request: web.Request) -> web.StreamResponse:
        """Send whether the query's `anchor` may be the only gateway, so that the page can warn before its removal."""
        anchor_name = request.query.get("anchor", "")
        is_only_gateway = await asyncio.to_thread(may_be_only_gateway, self._site.model_copy(), anchor_name)
        return web.json_response({"may_be_only_gateway": is_only_gateway})

    def _get_floor_number(self, request: web.Request) -> int:
        if (number := int(request.match_info["floor"])) not in self._site.floor_numbers:
            raise web.HTTPNotFound(text=f"The site has no floor {number}.")
        return number

    def _run_operation(self, operation: Callable[[], int]) -> web.StreamResponse:
        """Run `operation`, and respond with the floor number that it returns."""
        try:
            return web.json_response({"floor": operation()})
        except OSError as error:
            raise RadiofixError(f"Not saved: {describe_os_error(error)}.") from error
        except RadiofixError as error:
            raise RadiofixError(str(error).replace(f"{self._site.path}: ", "Not saved: ", 1)) from error
        finally:
            self._publish_site()

    def _publish_site(self) -> None:
        """Update the response of `GET /site`, adding the revision, the next undo and redo, and the estimates."""
        editor: dict[str, Any] = {"revision": self._history.revision}
        for name, stack in (("undo", self._history.undo_stack), ("redo", self._history.redo_stack)):
            editor[name] = {"id": stack[-1].id, "description": stack[-1].description} if stack else None
        estimates = load_pending_estimates(self._site)
        editor["estimates"] = [estimate.model_dump() | {"name": name} for name, estimate in estimates.items()]
        self._server.refresh_site_response({"editor": editor})


def create_editor_server(site: Site, listen: str, compute_forecast: ComputeForecast) -> MapServer:
    """Return a server, not yet started, on the address `listen`, whose page edits the file of `site`."""
    history = EditHistory(site)
    server = MapServer(site, listen, "edit")
    routes = _EditorRoutes(site, history, server, compute_forecast)
    server.state_provider = routes.get_state
    server.routes += [
        web.post("/edit", routes.handle_edit),
        web.post("/edit/{direction:undo|redo}", routes.handle_undo_or_redo),
        web.post(f"/plan/{_FLOOR_PARAMETER}", routes.handle_plan_upload),
        web.get(f"/forecast/{_FLOOR_PARAMETER}", routes.handle_forecast),
        web.get("/gateway", routes.handle_gateway_check),
    ]
    return server
