"""What is made from a finished run: plots, videos and exported policies."""
