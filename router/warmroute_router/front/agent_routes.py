"""The Responses and Messages routes, where the workers are our own. Each request runs as a chat."""

import msgspec

from warmroute_proto.replies import to_json
from warmroute_router.apis.agents.bodies import MessagesBody, ResponsesBody
from warmroute_router.apis.agents.message_shape import MessageShape
from warmroute_router.apis.agents.response_shape import ResponseShape
from warmroute_router.apis.fields import decode_object, read_fields, supported_fields, typed_fields
from warmroute_router.front.exchange import Exchange
from warmroute_router.front.openai_routes import answer
from warmroute_router.router import Router


class AgentRoutes:
    """Each route raises HttpError and ServingError."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def responses(self, exchange: Exchange) -> None:
        fields = supported_fields(decode_object(await exchange.read_body()), but="reasoning")
        with typed_fields():
            body = msgspec.convert(fields, ResponsesBody, str_keys=True)
        request = body.to_request()
        shape = ResponseShape(self._router.name_of(request), self._router.token_bytes, fields, body.name_tools())
        await exchange.until_disconnect(answer(self._router, exchange, request, shape, streamed=body.stream))

    async def messages(self, exchange: Exchange) -> None:
        body = await _read_messages(exchange)
        request = body.to_request()
        shape = MessageShape(self._router.name_of(request), self._router.token_bytes, request.sampling.stop)
        await exchange.until_disconnect(answer(self._router, exchange, request, shape, streamed=body.stream))

    async def count_tokens(self, exchange: Exchange) -> None:
        (token_ids,) = await self._router.tokenize((await _read_messages(exchange)).to_request())
        await exchange.respond(to_json({"input_tokens": len(token_ids)}))


async def _read_messages(exchange: Exchange) -> MessagesBody:
    fields = read_fields(await exchange.read_body())
    with typed_fields():
        return msgspec.convert(fields, MessagesBody, str_keys=True)
