"""The built-in readers. Each takes a path and the options, and yields `Batch`es."""
