"""The built-in segmenter, for flat images and volumes."""
