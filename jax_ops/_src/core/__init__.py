"""The op mechanism. It knows no op."""
