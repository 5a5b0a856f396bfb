"""One module for each tokenizer library. Each turns a tokenizer or its file into a `Source`."""
