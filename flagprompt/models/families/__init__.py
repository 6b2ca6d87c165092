"""One file for each kind of language model, and the layout and packing that they share."""
