"""A FABRIC slice, made with FABlib and then driven by the ssh back end."""
