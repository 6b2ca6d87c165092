"""What a method produces and `predict` uses, and the run folder that stores it. Much of it needs no torch."""
