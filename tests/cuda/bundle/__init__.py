"""One visit to a GPU: what is packed for it, and what runs there."""
