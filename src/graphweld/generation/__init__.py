"""Text from a language model: its folder, its tokenizer, and the loop over a stream."""
