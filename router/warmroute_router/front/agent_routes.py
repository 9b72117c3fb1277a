"""The Responses and Messages routes, where the workers are our own. Each request runs as a chat."""

from warmroute_proto.replies import to_json
from warmroute_proto.token_ids import count_ids
from warmroute_router.apis.agents.bodies import MessagesBody, ResponsesBody
from warmroute_router.apis.agents.message_shape import MessageShape
from warmroute_router.apis.agents.response_shape import ResponseShape
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import read_as, supported_fields
from warmroute_router.apis.shapes import Shape
from warmroute_router.front.exchange import Exchange
from warmroute_router.front.openai_routes import answer
from warmroute_router.request import Request
from warmroute_router.router import Router


class AgentRoutes:
    """Each route takes the body's fields, and raises ServingError."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def responses(self, exchange: Exchange, given: Fields) -> None:
        fields = supported_fields(given, but=["reasoning"])
        body = read_as(ResponsesBody, fields)
        request = await exchange.digest(body.to_request)
        token_bytes = self._router.pick(request.model).tokenizer.token_bytes
        shape = ResponseShape(self._router.name_of(request.model), token_bytes, fields, body.name_tools())
        try:
            await self._answer(exchange, request, shape, is_streamed=body.stream)
        finally:
            exchange.next_sequence_number = shape.next_sequence_number

    async def messages(self, exchange: Exchange, given: Fields) -> None:
        body = _read_messages(given)
        request = await exchange.digest(body.to_request)
        token_bytes = self._router.pick(request.model).tokenizer.token_bytes
        shape = MessageShape(self._router.name_of(request.model), token_bytes, request.sampling.stop)
        await self._answer(exchange, request, shape, is_streamed=body.stream)

    async def count_tokens(self, exchange: Exchange, given: Fields) -> None:
        request = await exchange.digest(_read_messages(given).to_request)

        async def count() -> None:
            (token_ids,) = await self._router.tokenize(request)
            await exchange.respond(to_json({"input_tokens": count_ids(token_ids)}))

        await exchange.until_disconnect(count())

    async def _answer(self, exchange: Exchange, request: Request, shape: Shape, *, is_streamed: bool) -> None:
        work = answer(self._router, exchange, request, lambda _prompts: shape, is_streamed=is_streamed)
        await exchange.until_disconnect(work)


def _read_messages(given: Fields) -> MessagesBody:
    return read_as(MessagesBody, supported_fields(given))
