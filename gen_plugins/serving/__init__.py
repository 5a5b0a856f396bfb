"""What any server of tries needs. It imports no engine and no torch."""
