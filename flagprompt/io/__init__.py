"""Files to rows of cells, and back. Nothing here knows a task."""
