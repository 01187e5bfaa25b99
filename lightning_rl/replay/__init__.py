"""What replay algorithms sample from: storage, windows and priorities."""
