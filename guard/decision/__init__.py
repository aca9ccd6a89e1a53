"""From scores to verdicts, and from verdicts to what stops. Nothing here knows a model."""
