"""What a layer keeps for a node, with a module for each kind of layer."""
