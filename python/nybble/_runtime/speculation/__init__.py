"""Exact speculation: a drafter guesses the next tokens, and one step of the model verifies them all."""
