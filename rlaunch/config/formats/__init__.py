"""Other tools' files, read as profiles."""
