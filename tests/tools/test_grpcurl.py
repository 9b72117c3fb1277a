import json
import subprocess

from tests.support.commands import FREE_PORTS, Command


def test_grpcurl_lists_the_service_and_generates_without_proto_files(program, toy_model, tmp_path):
    grpcurl = program("grpcurl")
    with Command("serve", toy_model, "--simulated", *FREE_PORTS) as serve:

        def call(*words, request=None):
            data = ("-d", json.dumps(request)) if request else ()
            command = [grpcurl, "-plaintext", *data, serve.grpc_address(), *words]
            return subprocess.check_output(command, text=True, cwd=tmp_path)

        assert "warmroute.v1.Router" in call("list").split()
        methods = {name.rpartition(".")[2] for name in call("list", "warmroute.v1.Router").split()}
        assert methods == {
            "Generate",
            "GenerateStream",
            "Explain",
            "ExplainPast",
            "GetStatus",
            "Tokenize",
            "Detokenize",
        }
        assert json.loads(call("grpc.health.v1.Health/Check")) == {"status": "SERVING"}

        request = {
            "prompts": [{"text": "x" * 42}, {"token_ids": {"ids": list(range(52))}}],
            "sampling": {"max_tokens": 8, "temperature": 0, "n": 1},
            "model": "",
            "cache_salt": "",
        }
        cold, warm = (json.loads(call("warmroute.v1.Router/Generate", request=request)) for _ in range(2))
        assert [len(choice["token_ids"]) for choice in cold["choices"]] == [8, 8]
        assert (cold["usage"]["cached_tokens"], warm["usage"]["cached_tokens"]) == (0, 80)
        assert '"cached_tokens": 80' in call("warmroute.v1.Router/GenerateStream", request=request)
