"""Two output folders, one model and one budget of tokens: which trains it better."""
