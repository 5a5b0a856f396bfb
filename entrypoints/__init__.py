"""The doors that hosts open: the command line and the plugin functions for vLLM."""
