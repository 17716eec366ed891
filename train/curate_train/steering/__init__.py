"""SteerLM: predicting attributes, labelling rows with them, tuning on them, and asking for them."""
