"""The counters and histograms, and the journal to which every process appends them."""
