"""Using a trained agent: scoring it, watching it and exporting it."""
