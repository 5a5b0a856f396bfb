"""The two text plugins, `detokenizer` and `token_text`. Each has an `install`, and works alone."""
