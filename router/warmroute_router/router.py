"""The way in for every front end: it admits a request, and picks the model that serves it."""

from warmroute_host.settings import Settings
from warmroute_proto.errors import UnknownModelError, quote
from warmroute_proto.replies import Explanation, Status
from warmroute_router.admission import Admission
from warmroute_router.dispatch.runs import RequestRun
from warmroute_router.intake.forwarded import ForwardedRequest
from warmroute_router.models.forwarding import FoundIds
from warmroute_router.models.served_model import ServedModel
from warmroute_router.observing.figures import AskAll
from warmroute_router.observing.observer import Observer
from warmroute_router.observing.trace import Trace
from warmroute_router.output.relay import Relay
from warmroute_router.output.reply import Reply
from warmroute_router.request import Request
from warmroute_router.tenants import Tenant


class Router:
    """Every method that takes a request or a model's name may raise ServingError."""

    def __init__(self, model: ServedModel, admission: Admission, observer: Observer, ask_all: AskAll | None) -> None:
        self.model = model
        self.admission = admission
        self.observer = observer
        self.ask_all = ask_all
        """None unless other processes share the ports."""
        self.is_draining = False

    @property
    def is_ready(self) -> bool:
        return bool(self.model.workers) and not self.is_draining

    def configure(self, settings: Settings) -> None:
        self.settings = settings

    def start_draining(self) -> None:
        self.is_draining = True
        self.model.fleet.announce_change()

    def name_of(self, given: str) -> str:
        """The model's name in a reply or a record, for the name in a request, which may be empty."""
        return given or self.model.name

    def pick(self, name: str) -> ServedModel:
        if not name or name == self.model.name or name in self.model.names:
            return self.model
        served = ", ".join(map(repr, self.model.names))
        raise UnknownModelError(f"{quote(name)} is not served here; use {served}", field="model")

    async def generate(self, request: Request, trace: Trace) -> RequestRun[Reply]:
        """For a `with` block, with no wait between."""
        trace.model = self.name_of(request.model)
        permit = self.admission.admit()
        try:
            return await self.pick(request.model).generate(request, permit, trace)
        except BaseException:
            permit.leave()
            raise

    async def forward(self, request: ForwardedRequest, trace: Trace) -> RequestRun[Relay]:
        """Like `generate`, for a request that goes whole to an outside server."""
        trace.model = self.name_of(request.model)
        permit = self.admission.admit()
        try:
            return await self.pick(request.model).forward(request, permit, trace)
        except BaseException:
            permit.leave()
            raise

    async def explain(self, request: Request | ForwardedRequest) -> Explanation:
        with self.admission.admit():
            return await self.pick(request.model).explain(request)

    async def tokenize(self, request: Request) -> list[list[int]]:
        with self.admission.admit():
            return await self.pick(request.model).tokenize(request)

    async def find_ids(self, request: ForwardedRequest) -> FoundIds:
        with self.admission.admit():
            return await self.pick(request.model).forwarding.find_ids(request)

    def status(self, tenant: Tenant | None = None) -> Status:
        """Of this process. The totals are a tenant's own, or else everyone's."""
        return self.model.status(tenant)
