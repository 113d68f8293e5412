"""OpenAI's Chat Completions, which nearly every provider speaks."""
