"""The dialect of OpenAI's Chat Completions API, which nearly every provider supports."""
