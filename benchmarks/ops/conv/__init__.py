"""The layers that `conv` and `conv_transpose` are timed on, and the tuning of their rule."""
