"""Hugging Face's and Lightning's trainers, which make the wrapper and optimizer only to train."""
