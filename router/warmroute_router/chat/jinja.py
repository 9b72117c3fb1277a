"""Runs a chat template as transformers does, without the steps that plain JSON messages do not need.

transformers copies every message before it renders, and its sandbox judges each attribute anew. Together those take
twice as long as the template itself.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

_MAX_VERDICTS = 1024

Entry = dict[str, Any]


class Renderer:
    """Threads may share one."""

    def __init__(self) -> None:
        # This part of transformers loads no torch. It is slow to import, so that is not left to a request.
        from transformers.utils import chat_template_utils

        self._render_whole = chat_template_utils.render_jinja_template
        self._compile: Callable[[str], Any] | None = getattr(chat_template_utils, "_compile_jinja_template", None)
        self._templates: dict[str, Any] = {}

    def render(
        self, source: str, entries: list[Entry], tools: list[Any] | None, names: dict[str, Any], *, continues: bool
    ) -> str:
        """All values must be plain JSON. Raises whatever the template does."""
        if continues or self._compile is None or any(map(methodcaller("get", "reasoning_content"), entries)):
            rendered = self._render_whole(
                [entries], tools, chat_template=source, continue_final_message=continues, **names
            )
            return str(rendered[0][0])
        if (template := self._templates.get(source)) is None:
            template = self._templates[source] = self._compile(source)
            _remember_verdicts(template.environment)
        return str(template.render({"messages": entries, "tools": tools, "documents": None, **names}))


def _remember_verdicts(sandbox: Any) -> None:
    """Whether an attribute is safe depends only on its name and the type of its owner."""
    judge = type(sandbox).is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (is_safe := verdicts.get((type(owner), name))) is None:
            is_safe = bool(judge(sandbox, owner, name, value))
            if len(verdicts) < _MAX_VERDICTS:
                verdicts[type(owner), name] = is_safe
        return is_safe

    sandbox.is_safe_attribute = is_safe_attribute
