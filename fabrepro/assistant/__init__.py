"""Use a language model to read and word text. It runs nothing, and sets no number and no verdict."""
