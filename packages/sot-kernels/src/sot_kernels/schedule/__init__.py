"""How each loop runs on a target: the order of its axes, its tiles, its threads and its memory."""
