"""The op mechanism and the argument checks that all families share. It knows no family."""
