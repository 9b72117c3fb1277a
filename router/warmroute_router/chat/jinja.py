"""Runs a chat template as transformers does, without the steps that plain JSON messages do not need.

transformers copies every message and tool before it renders, which takes as long as the template itself.
"""

import inspect
from collections.abc import Callable
from typing import Any

from warmroute_router.chat.compiler import compile_template
from warmroute_router.chat.listings import new_listing_memo
from warmroute_router.chat.printing import JsonPrinter
from warmroute_router.chat.sandbox import add_short_cuts

Entry = dict[str, Any]


class Renderer:
    """Threads may share one."""

    def __init__(self, printer: JsonPrinter) -> None:
        # This part of transformers loads no torch. It is slow to import, so that is not left to a request.
        from transformers.utils import chat_template_utils

        self._render_whole = chat_template_utils.render_jinja_template
        self._compile: Callable[[str], Any] | None = getattr(chat_template_utils, "_compile_jinja_template", None)
        self._alias: Callable[[Any], Any] | None = getattr(chat_template_utils, "_alias_reasoning_fields", None)
        self._printer = printer
        self._listings = new_listing_memo()
        self._templates: dict[str, Any] = {}

    def render(
        self, source: str, entries: list[Entry], tools: list[Any] | None, names: dict[str, Any], *, continues: bool
    ) -> str:
        """All values must be plain JSON. Raises whatever the template does."""
        if continues or self._compile is None or self._alias is None:
            rendered = self._render_whole(
                [entries], tools, chat_template=source, continue_final_message=continues, **names
            )
            return str(rendered[0][0])
        if (template := self._templates.get(source)) is None:
            template = self._templates[source] = self._compile_with_short_cuts(self._compile, source)
        if any("reasoning_content" in entry for entry in entries):
            entries = self._alias(entries)
        return str(template.render({"messages": entries, "tools": tools, "documents": None, **names}))

    def _compile_with_short_cuts(self, compile_plainly: Callable[[str], Any], source: str) -> Any:
        sandbox = inspect.unwrap(compile_plainly)("").environment  # Past transformers' cache, since we change it.
        add_short_cuts(sandbox)
        sandbox.filters["tojson"] = self._printer.to_json
        return compile_template(source, sandbox, self._listings)
