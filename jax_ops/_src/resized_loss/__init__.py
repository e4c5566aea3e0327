"""Cross entropy on logits that are resized as they are read."""
