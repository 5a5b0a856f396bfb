"""Token ids to text. Knows no engine and no torch."""
