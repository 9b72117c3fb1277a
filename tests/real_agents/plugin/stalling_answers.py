"""Runs inside vLLM, and halts a scripted answer at a chosen word, so that a test can kill the server just there."""

import os
import threading
from contextlib import suppress

from scripted_answers import ScriptedAnswers


class StallingAnswers(ScriptedAnswers):
    """The first server to say the text in the file `stall_at` takes that file, and leaves its id in `stalled`."""

    def new_req_logits_processor(self, params):
        force = super().new_req_logits_processor(params)

        def force_or_stall(prompt_ids, output_ids, logits):
            with suppress(FileNotFoundError):
                self._stall_if_told(self._tokenizer.decode(output_ids, skip_special_tokens=False))
            return force(prompt_ids, output_ids, logits)

        return force_or_stall

    def _stall_if_told(self, said):
        order = self._folder / "stall_at"
        if order.read_text() in said:
            order.write_text(str(os.getsid(0)))
            order.rename(self._folder / "stalled")
            threading.Event().wait()
