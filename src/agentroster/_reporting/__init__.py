"""From something that happens in a scope to the receivers that may hear of it."""
