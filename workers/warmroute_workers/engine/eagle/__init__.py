"""EAGLE and EAGLE-3 draft heads: their files, their forward pass, and their part in a step."""
