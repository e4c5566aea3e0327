"""The implementation. Nothing here is public: import from the modules one level up."""
