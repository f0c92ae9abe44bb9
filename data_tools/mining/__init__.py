"""Mining of new words and labelled pairs from a corpus."""
