"""Runs in an API server, or in the process that holds an `LLM`: requests in, answers out."""
