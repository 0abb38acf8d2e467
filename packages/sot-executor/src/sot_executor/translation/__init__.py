"""How one call becomes one cache entry."""
