"""`warmroute serve` tells real servers' models apart. `make test-vllm` runs this; CI does not."""

import pytest

from tests.real_vllm.record_models import BASE, copy_model, variant
from tests.real_vllm.servers import run_servers, serve_command
from tests.support.smol import SMOL

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    copy = variant("bfloat16", name="chat", model=copy_model(tmp_path_factory.mktemp("models") / "copy"))
    with run_servers(SMOL, [variant("float32"), copy, variant("float32", name=SMOL, model=BASE)]) as urls:
        yield urls


def test_one_model_under_another_name_folder_and_dtype_gets_a_warning(urls, tmp_path):
    tuned, copy, _ = urls
    with serve_command(copy_model(tmp_path / "unlisted"), [tuned, copy]) as serve:
        serve.grpc_address()
        assert f"vLLM at {copy} runs 'chat'" in serve.stderr
        assert "pooled, as their logprobs agree" in serve.stderr


def test_a_fine_tune_and_its_base_are_refused_even_under_one_name(urls):
    tuned, _, base = urls
    with serve_command(SMOL, [tuned, base]) as serve:
        assert serve.wait() == 1
        assert f"cannot use vLLM at {base}: it runs {SMOL!r} (from {BASE}), and vLLM at {tuned} runs" in serve.stderr
