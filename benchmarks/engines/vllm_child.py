"""Steps vLLM's engine, in vLLM's own Python. Each line in is a call as JSON, and each line out its seconds."""

import itertools
import json
import os
import sys
import time


class Stepper:
    def __init__(self, folder: str, dtype: str) -> None:
        from vllm import LLM, SamplingParams

        self.engine = LLM(folder, dtype=dtype, max_model_len=4096, max_num_seqs=64).llm_engine
        self.sampling = SamplingParams(temperature=0, max_tokens=1024, ignore_eos=True)
        self.names, self.running = map(str, itertools.count()), []

    def prefill(self, prompts: list[list[int]]) -> None:
        for prompt in prompts:
            self.running.append(next(self.names))
            self.engine.add_request(self.running[-1], {"prompt_token_ids": prompt}, self.sampling)
        answered = set()
        while len(answered) < len(prompts):
            answered |= {output.request_id for output in self.engine.step()}

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            outputs = self.engine.step()
            assert len(outputs) == len(self.running)

    def drop_all(self) -> None:
        self.engine.abort_request(self.running)
        self.running = []


def main(folder: str, dtype: str, clock_name: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output.
    stepper, clock = Stepper(folder, dtype), getattr(time, clock_name)
    for call, argument in map(json.loads, sys.stdin):
        if call == "prefill":
            stepper.drop_all()
        started = clock()
        getattr(stepper, call)(argument)
        print((clock() - started) / (argument if call == "decode" else 1), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
