"""Each kind of file or object that holds a log."""
