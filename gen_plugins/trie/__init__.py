"""The catalog trie and its beam search. Knows no engine and no torch."""
