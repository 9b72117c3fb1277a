apiVersion: v2
name: warmroute
description: An LLM serving cluster that sends each prompt to the worker that holds its KV cache
type: application
version: 0.1.0
appVersion: 0.1.0
# vLLM runs as a native sidecar, so that it starts before its bridge and stops after it.
kubeVersion: ">=1.29.0-0"
