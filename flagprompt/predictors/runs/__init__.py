"""The run folder: its manifest, saving and loading."""
