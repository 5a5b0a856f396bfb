"""Rows of tokens and their ids, in flat arrays: what a catalog yields and a trie is built from."""
