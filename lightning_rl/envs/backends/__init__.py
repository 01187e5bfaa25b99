"""What steps the envs of each library."""
