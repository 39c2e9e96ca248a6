"""Generated text to reasoning, answer and tool-call events."""
