"""Plain transformers, to compare the engine with."""

import torch
import transformers


class Reference:
    def __init__(self, model, device, dtype="float32"):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)
        self.model.generation_config.eos_token_id = None
        self._known = {}

    def greedy(self, prompt, tokens):
        key = (*prompt, tokens)
        if key not in self._known:
            ids = torch.tensor([prompt], device=self.model.device)
            output = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
            )
            self._known[key] = output[0, len(prompt) :].tolist()
        return self._known[key]

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids], device=self.model.device)).logits[0].float()
