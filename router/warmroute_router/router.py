"""The way in for every front end: it admits a request, and picks the model that serves it."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from warmroute_host.settings import Settings
from warmroute_proto.errors import UnknownModelError, quote
from warmroute_proto.replies import Explanation, Status
from warmroute_router.admission import Admission, Permit
from warmroute_router.dispatch.runs import RequestRun
from warmroute_router.intake.forwarded import ForwardedRequest
from warmroute_router.models.catalog import Catalog
from warmroute_router.models.forwarding import FoundIds
from warmroute_router.models.served_model import ServedModel
from warmroute_router.models.status import describe_router
from warmroute_router.observing.figures import AskAll
from warmroute_router.observing.observer import Observer
from warmroute_router.observing.trace import Trace
from warmroute_router.output.interface import Output
from warmroute_router.output.relay import Relay
from warmroute_router.output.reply import Reply
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.quotas.limiter import Limiter, Reservation, has_limits
from warmroute_router.request import Request
from warmroute_router.tenants import Tenant

_Request = TypeVar("_Request", bound=Request | ForwardedRequest)
_Output = TypeVar("_Output", bound=Output)


class Router:
    """Every method that takes a request or a model's name may raise ServingError."""

    def __init__(
        self, catalog: Catalog, admission: Admission, limiter: Limiter, observer: Observer, ask_all: AskAll | None
    ) -> None:
        self.catalog = catalog
        self.admission = admission
        self.limiter = limiter
        self.observer = observer
        self.ask_all = ask_all
        """None unless other processes share the ports."""
        self.is_draining = False

    @property
    def model(self) -> ServedModel:
        """That of a request which names none."""
        return self.pick("")

    @property
    def workers(self) -> list[WorkerState]:
        return [worker for model in self.catalog.models.values() for worker in model.workers]

    @property
    def is_ready(self) -> bool:
        has_workers = any(model.workers for model in self.catalog.models.values())
        return has_workers and self.catalog.has_first_models and not self.is_draining

    def configure(self, settings: Settings) -> None:
        self.catalog.configure(settings)
        if any(map(has_limits, settings.tenants.values())):
            self.limiter.start()

    def start_draining(self) -> None:
        self.is_draining = True
        self.catalog.announce_change()

    def name_of(self, given: str) -> str:
        """The model's name in a reply or a record, for the name in a request, which may be empty or an alias."""
        return self.catalog.names.resolve(given)

    def pick(self, name: str) -> ServedModel:
        return self.catalog.names.pick(name)

    def pick_for(self, tenant: Tenant, given: str) -> ServedModel:
        """A model that the tenant may not use is refused as such, whether or not it is served now."""
        name = self.name_of(given)
        if name and not self.allows(tenant, name):
            allowed = ", ".join(map(repr, tenant.entry.models or ())) or "none"
            problem = f"this key may not use {quote(name)}; the models of {tenant.account!r} are {allowed}"
            raise UnknownModelError(problem, field="model")
        return self.pick(given)

    async def generate(self, request: Request, trace: Trace) -> RequestRun[Reply]:
        """For a `with` block, with no wait between."""
        return await self._start(ServedModel.generate, request, trace)

    async def forward(self, request: ForwardedRequest, trace: Trace) -> RequestRun[Relay]:
        """Like `generate`, for a request that goes whole to an outside server."""
        return await self._start(ServedModel.forward, request, trace)

    async def is_for_own_workers(self, request: ForwardedRequest) -> bool:
        model, request, permit = self._admit(request)
        with permit:
            return await model.is_for_own_workers(request)

    async def explain(self, request: Request | ForwardedRequest) -> Explanation:
        model, request, permit = self._admit(request)
        with permit:
            return await model.explain(request)

    async def tokenize(self, request: Request) -> list[bytes]:
        model, request, permit = self._admit(request)
        with permit:
            return await model.tokenize(request)

    async def find_ids(self, request: ForwardedRequest) -> FoundIds:
        model, request, permit = self._admit(request)
        with permit:
            return await model.forwarding.find_ids(request)

    def status(self, tenant: Tenant | None = None) -> Status:
        """Of this process. The totals are a tenant's own, or else everyone's, as they are for an admin."""
        return describe_router(self.catalog, None if tenant and tenant.is_admin else tenant)

    def allows(self, tenant: Tenant, name: str) -> bool:
        """Whether the tenant may use the model that `name_of` names so. Its adapters come with it."""
        if tenant.entry.models is None:
            return True
        allowed = set(map(self.name_of, filter(None, tenant.entry.models)))
        served = self.catalog.names.models
        if name in served:
            return not allowed.isdisjoint((name, *served[name].base_names))
        return name in allowed or not allowed <= served.keys()  # It may yet turn out to be a name of one that is away.

    async def _start(
        self,
        prepare: Callable[[ServedModel, _Request, Permit, Trace], Awaitable[RequestRun[_Output]]],
        request: _Request,
        trace: Trace,
    ) -> RequestRun[_Output]:
        """Closing the trace settles what is reserved here."""
        trace.model = self.name_of(request.model)
        model, request, permit = self._admit(request)
        trace.served_as = model.name
        tenant = request.tenant
        try:
            if not (has_limits(tenant.entry) and trace.is_recorded):
                return await prepare(model, request, permit, trace)
            if trace.reservation:  # Our own engine has refused it, and now a server is tried.
                trace.reservation.settle(0)
            reservation = trace.reservation = Reservation(self.limiter, tenant.account, tenant.entry)
            reservation.check()
            run = await prepare(model, request, permit, trace)
            await reservation.reserve(run.prompts, model.context_tokens)
        except BaseException:
            permit.leave()
            raise
        return run

    def _admit(self, request: _Request) -> tuple[ServedModel, _Request, Permit]:
        """The request comes back with its model's own name in place of an alias."""
        tenant = request.tenant
        model = self.pick_for(tenant, request.model)
        name = self.name_of(request.model)
        if request.model not in ("", name):
            request = replace(request, model=name)
        return model, request, self.admission.admit(model.name if len(self.catalog.models) > 1 else "", tenant.stake)
