"""Fails if any of the package's files import each other in a circle, even inside a function or only for types."""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("flagprompt", cache_dir=None)
# The top file imports nothing until it is asked for a name.
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"flagprompt"}}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit("These files import each other in a circle: " + " <- ".join(error.args[1]))
