"""What happened when code was translated, for people and for tools."""
