"""Export to other programs' files, and import from them."""
