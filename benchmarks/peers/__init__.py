"""Other libraries, each set up once and then called as cheaply as its interface allows."""

from importlib.util import find_spec

HAS_POWERBOXES = find_spec("powerboxes") is not None
