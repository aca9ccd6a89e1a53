"""Messages in all their spellings, templates, token ids and spans. Nothing here needs torch."""
