"""Images on their way from a row to the model and to the reward."""
