"""What a trace does where eager code would ask the devices about a shape or a layout."""
