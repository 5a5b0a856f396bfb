"""Rewrites a JSON schema into the part of JSON Schema that xgrammar is known to enforce.

`document` reads it, `shapes` works out which values it allows, and `writer` writes those down.
"""
