"""Why a prompt was not cached, found by comparing its hashes with those of earlier prompts."""
