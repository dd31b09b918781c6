"""One module for each kind of descriptor. The name of the module is the name of the kind in an image."""
