"""What a back end is asked to build and run, in terms that fit every back end."""
