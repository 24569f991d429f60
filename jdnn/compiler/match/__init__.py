"""One file for each pattern. A pattern offers candidates, and claims nothing."""
