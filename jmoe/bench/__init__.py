"""Times and tunes layers, for `jmoe bench` and `jmoe tune`. Nothing here prints."""
