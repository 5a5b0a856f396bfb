"""What a caller gives the adapter: checked, padded, and prepared by `generate`."""
