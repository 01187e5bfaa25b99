"""What training, starting and reading logs cost in time and memory."""
