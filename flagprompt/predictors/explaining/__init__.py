"""Why a row got its label: the words that mattered, what each model said, and the nearest training rows."""
