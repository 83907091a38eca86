"""One file for each change: its sign, its edits, its words and its line for each framework."""
