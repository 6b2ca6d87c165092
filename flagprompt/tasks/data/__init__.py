"""Rows of cells to examples, and predictions back to rows."""
