"""The review: what to change and what it would gain, on one page."""
