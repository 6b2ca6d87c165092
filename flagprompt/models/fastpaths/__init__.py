"""Shortcuts that give the same scores with less arithmetic."""
