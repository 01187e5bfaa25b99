"""Network recipes, and the modules that are built from them."""
