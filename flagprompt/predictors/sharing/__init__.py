"""Runs on the Hugging Face hub: uploading one with its model card, and finding one by its name."""
