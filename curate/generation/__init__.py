"""The parts of `Generate`: prompts from rows, a client for servers, and the choice among replies."""
