"""`TokenizerAdapter`, its command tokens, and the vocabularies under it."""
