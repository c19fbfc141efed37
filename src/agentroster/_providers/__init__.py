"""DI providers as definitions of components."""
