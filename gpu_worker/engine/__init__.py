"""Token ids in, token ids out. Depends on nothing else in Headrace."""
