"""The classifier on a Hugging Face model, which every site holds and no job sends."""
