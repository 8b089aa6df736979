"""The fabric back end makes a FABRIC slice with FABlib, and then drives it with the ssh back end."""
