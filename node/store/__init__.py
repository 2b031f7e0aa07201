"""A node's database, the history that it holds, and which model files it keeps."""
