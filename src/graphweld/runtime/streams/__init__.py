"""Runs that carry state from one to the next: a decoder's cache, or a recurrent model's memory."""
