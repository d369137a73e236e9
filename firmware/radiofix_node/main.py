# A node's main.py.
import radiofix_node

radiofix_node.run()
