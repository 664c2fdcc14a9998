"""Running a plan's compiled steps: from packs to one native call, and the threads."""
