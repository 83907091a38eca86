"""One module or package per analysis: a function from a profile to a result, and its report."""
