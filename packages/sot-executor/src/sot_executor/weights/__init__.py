"""The weights of a frozen layer: how they are stored, and how code outside a graph gets to see them."""
