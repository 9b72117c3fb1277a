"""SGLang, from version 1.0."""
