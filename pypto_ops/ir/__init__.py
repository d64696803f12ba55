"""The intermediate representation that the front end builds and every target reads."""
