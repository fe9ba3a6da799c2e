"""The add-on for a loss scale: how it moves, how it is first found, and how user code is kept from meeting it."""
