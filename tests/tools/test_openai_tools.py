"""Load generators and eval harnesses, as they are, against the real model."""

import json
import os
import subprocess

import pytest

from tests.support.commands import FREE_PORTS, Command
from tests.support.smol import SMOL

QUESTIONS = [
    ("The capital of France is", ["Paris", "a banana", "Rome"], 0),
    ("Water freezes at zero degrees", ["north", "Celsius", "of freedom"], 1),
    ("A week has seven", ["legs", "moons", "days"], 2),
    ("The author of the longest poem in the café's guest book was", ["a sailor", "the cook", "nobody"], 2),
]


@pytest.fixture(scope="module")
def url():
    with Command("serve", SMOL, "--device", "cpu", "--kv-cache-tokens", 8192, *FREE_PORTS) as serve:
        yield serve.wait_for(r"OpenAI +(\S+)/v1")[1]


def run(*command, cwd):
    env = {**os.environ, "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(cwd / "datasets")}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_aiperf_completes_a_run(program, url, tmp_path):
    run(
        *(program("aiperf"), "profile", "--model", SMOL, "--url", url, "--endpoint-type", "chat", "--streaming"),
        *("--request-count", 6, "--concurrency", 2, "--isl", 40, "--osl", 8, "--extra-inputs", "ignore_eos:true"),
        *("--no-gpu-telemetry", "--ui", "none", "--artifact-dir", tmp_path),
        cwd=tmp_path,
    )
    summary = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (summary["request_count"]["avg"], summary["error_summary"]) == (6, [])
    assert summary["time_to_first_token"]["avg"] > 0


def test_lm_eval_scores_a_task_as_its_hf_back_end_does(program, url, tmp_path):
    rows = [json.dumps({"text": text, "choices": choices, "label": label}) for text, choices, label in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "small.yaml").write_text(json.dumps(task))

    def evaluate(back_end, settings):
        run(
            *(program("lm_eval"), "--model", back_end, "--model_args", settings, "--device", "cpu", "--batch_size", 4),
            *("--tasks", "small", "--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / back_end),
            cwd=tmp_path,
        )
        samples = map(json.loads, next((tmp_path / back_end).rglob("samples_*.jsonl")).read_text().splitlines())
        answers = [(*answer, sample["acc"]) for sample in samples for answer in sample["filtered_resps"]]
        return [float(answer[0]) for answer in answers], [answer[1:] for answer in answers]

    our_scores, our_verdicts = evaluate("local-completions", f"model={SMOL},base_url={url}/v1/completions")
    their_scores, their_verdicts = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert len(our_scores) == 12
    assert our_scores == pytest.approx(their_scores, abs=1e-3)
    assert our_verdicts == their_verdicts
