"""Runs inside vLLM, and makes its model say what a script says. See `scripted.py`."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

_RECENT_TOKENS = 4096


class ScriptedAnswers(AdapterLogitsProcessor):
    """It goes by the text alone, so it also carries on an answer whose start came as part of the prompt."""

    def __init__(self, vllm_config, *arguments):
        super().__init__(vllm_config, *arguments)
        self._folder = Path(vllm_config.model_config.model)
        self._tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        answers = json.loads((self._folder / "answers.json").read_text())

        def force(prompt_ids, output_ids, logits):
            token = self._next_token(answers, [*prompt_ids[-_RECENT_TOKENS:], *output_ids])
            if token is not None:
                logits.fill_(float("-inf"))
                logits[token] = 0
            return logits

        return force

    def _next_token(self, answers, ids):
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        cue = max(answers, key=text.rfind, default=None)
        if cue is None or cue not in text:
            return None
        answer = self._tokenizer.encode(answers[cue], add_special_tokens=False).ids
        said = next((n for n in range(len(answer) - 1, 0, -1) if ids[-n:] == answer[:n]), 0)
        for end in range(len(answers[cue]) - 1, len(self._tokenizer.decode(answer[:said], False)), -1):
            if text.endswith(answers[cue][:end]):  # The same text, in other tokens.
                return self._tokenizer.encode(answers[cue][end:], add_special_tokens=False).ids[0]
        return answer[said]
