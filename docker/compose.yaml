# The one-machine demo. `make demo` builds the images, writes demo/ with its keys, and starts this.
name: sojourn-demo
include:
  - demo/compose.yaml
